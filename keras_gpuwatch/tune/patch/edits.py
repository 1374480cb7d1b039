"""Each kind of change as an edit. What is written must be what the trial applied.

A line that several callers share is edited for them all, and verifying the whole script settles
whether that is right for each.
"""

import ast
import contextlib

from keras_gpuwatch.diagnosis.changes.workers import keras_arguments
from keras_gpuwatch.record import changes as kinds
from keras_gpuwatch.record.changes import Change, Data
from keras_gpuwatch.tune.patch.cache_edit import helper_name, write_cache
from keras_gpuwatch.tune.patch.extract import region_of
from keras_gpuwatch.tune.patch.origins import set_argument, set_origin
from keras_gpuwatch.tune.patch.script import Fit
from keras_gpuwatch.tune.patch.source_file import ByHand, SourceFile, name_of


def write_change(fit: Fit, change: Change) -> None:
    """Add the edits for one change to the script's files, or raise `ByHand`."""
    if isinstance(change, kinds.DataChange):
        _write_for_data(fit, change)
    else:
        _write_for_fit(fit, change)


def _write_for_data(fit: Fit, change: kinds.DataChange) -> None:
    match change:
        case kinds.Workers():
            _workers(fit, change)
        case kinds.ParallelMap():
            _parallel_map(fit, change)
        case kinds.Move():
            _move(fit, change)
        case kinds.Cache():
            write_cache(fit, change)
        case kinds.KeepDecoded():
            _keep_decoded(fit, change)
        case kinds.Prefetch(data):
            file, node = fit.data(data)
            file.append_to(node, f".prefetch({file.module_name('tensorflow', node)}.data.AUTOTUNE)")
        case kinds.NoAutotune(data):
            _with_option(fit, data, "options", "autotune.enabled = False", ".prefetch(2)")
        case kinds.TrimPadding():
            _trim_padding(fit, change)
        case kinds.SequenceLength():
            _sequence_length(fit, change)
        case _:
            raise ByHand("it is no edit")


def _write_for_fit(fit: Fit, change: Change) -> None:
    match change:
        case kinds.ValidationBatch(size):
            set_argument(fit, fit.call(), "validation_batch_size", size)
        case kinds.Compile():
            _compile(fit, change)
        case kinds.StepsPerExecution(count):
            was = fit.report.environment.settings.steps_per_execution
            call = fit.script.find(fit.sites.compile)
            set_argument(fit, call, "steps_per_execution", count, was=was)
        case kinds.AsyncCheckpoint():
            _background_checkpoints(fit)
        case kinds.Policy(name):
            _policy(fit, name)
        case kinds.BatchSize():
            _batch_size(fit, change)
        case _:
            raise ByHand("it is no edit")


def _workers(fit: Fit, change: kinds.Workers) -> None:
    loader = fit.loader(change.data)
    if loader.kind == "DataLoader":
        call = fit.script.find(fit.sites.loaders.get(change.data))
        set_argument(fit, call, "num_workers", change.count, position=5, was=loader.workers)
    elif fit.report.environment.settings.keras2:
        for name, value in keras_arguments(change).items():
            set_argument(fit, fit.call(), name, value)
    else:
        _workers_of_py_dataset(fit, change)
    if change.torch_threads:
        file, node = fit.call()
        torch = file.module_name("torch", node)
        file.add_before(node, [f"{torch}.set_num_threads({change.torch_threads})"])


def _workers_of_py_dataset(fit: Fit, change: kinds.Workers) -> None:
    file, data = fit.data(change.data)
    name, lines = file.quote(data), []
    if not isinstance(data, (ast.Name, ast.Attribute)):
        name = file.unused_name("train_data" if change.data == "training" else "val_data")
        lines.append(f"{name} = {file.quote(data)}")
        file.replace(data, name)
    settings = [f"{name}.{key} = {value}" for key, value in keras_arguments(change).items()]
    if lines or _is_first_time(fit, file, data, settings[0]):
        lines += settings
    if change.builds_first:
        if fit.report.source.library:
            raise ByHand("a library builds the model, so it cannot be built before the workers run")
        why = "or Keras builds it by reading ahead, and skips batches"
        lines.append(f"{fit.report.source.model or 'model'}.test_on_batch(*{name}[0])  # {why}")
    file.add_before(data, lines)


def _is_first_time(fit: Fit, file: SourceFile, data: ast.expr, code: str) -> bool:
    """Note that code, and return False if an earlier fit in the block has it for this data."""
    mentions = file.names(file.quote(data), data)
    if sum(isinstance(name.ctx, ast.Store) for name in mentions) != 1:
        return True
    statement = file.statement_of(data)
    earlier = file.block_of(statement)[: file.block_of(statement).index(statement)]
    fit.script.written.add((statement, code))
    return not any((other, code) in fit.script.written for other in earlier)


def _keep_decoded(fit: Fit, change: kinds.KeepDecoded) -> None:
    folder = f'folder="{change.folder}"' if change.folder else ""
    for reader in change.readers:
        file = fit.script.source(reader.file)
        region = region_of(file, reader)
        decorator = helper_name(file, region.called or region.nodes[0])
        if folder:
            decorator += f"({folder})"
        if region.called:
            file.decorate(region.called, decorator)
            continue
        comment = "once for each file, so nothing random belongs in here"
        lines = [f"@{decorator}  # {comment}", *region.function(region.name())]
        file.add_function(lines, region.nodes[0])
        region.call_in_its_place()
    if change.readers:
        return
    file, data = fit.data(change.data)
    code = f"{helper_name(file, data)}({', '.join(filter(None, [file.quote(data), folder]))})"
    if not isinstance(data, (ast.Name, ast.Attribute)):
        file.replace(data, code)
    elif _is_first_time(fit, file, data, code):
        file.add_before(data, [code])


def _parallel_map(fit: Fit, change: kinds.ParallelMap) -> None:
    file, call = fit.script.find(fit.stage(change.data, change.position))
    stages = fit.loader(change.data).stages
    position = 1 if name_of(call) == "map" else 3  # among the arguments, as in `interleave`
    given = file.argument(call, "num_parallel_calls", position)
    code = None
    if change.calls < 0 and (given is None or isinstance(given, ast.Constant)):
        code = f"{file.module_name('tensorflow', call)}.data.AUTOTUNE"
    set_argument(
        fit,
        (file, call),
        "num_parallel_calls",
        change.calls,
        position=position,
        was=stages[change.position].parallel_calls if stages else None,
        code=code,
    )
    if change.threads:
        name = "threads" if change.data == "training" else "val_threads"
        setting = f"threading.private_threadpool_size = {change.threads}"
        _with_option(fit, change.data, name, setting)


def _with_option(fit: Fit, data: Data, name: str, setting: str, first: str = "") -> None:
    """Append `first`, and then a `tf.data.Options` with that setting, to the fit's data."""
    file, node = fit.data(data)
    name, tf = file.unused_name(name), file.module_name("tensorflow", node)
    file.add_before(node, [f"{name} = {tf}.data.Options()", f"{name}.{setting}"])
    file.append_to(node, f"{first}.with_options({name})")


def _move(fit: Fit, change: kinds.Move) -> None:
    sites = (fit.stage(change.data, n) for n in range(change.before, change.position + 1))
    files, calls = zip(*map(fit.script.find, sites), strict=True)
    file = files[0]
    if len(set(files)) > 1 or not _is_one_pipeline(file, calls):
        raise ByHand("other code may use the dataset between those two stages")
    code = file.remove_method(calls[-1])
    if change.count not in (None, _size_of_stage(fit, change)):
        code = f".skip({change.count})"
    file.insert_before(calls[0], code)


def _size_of_stage(fit: Fit, change: kinds.Move) -> int | None:
    stages = fit.loader(change.data).stages
    return stages[change.position].size if stages else None


def _is_one_pipeline(file: SourceFile, calls: tuple[ast.Call, ...]) -> bool:
    """Whether they are one statement, or statements of one block that all assign one variable."""
    statements = set(map(file.statement_of, calls))
    if len(statements) == 1:
        return True
    assignments = [each for each in statements if isinstance(each, ast.Assign)]
    places = {(ast.unparse(each.targets[0]), file.parent_of(each)) for each in assignments}
    return len(assignments) == len(statements) and len(places) == 1


def _trim_padding(fit: Fit, change: kinds.TrimPadding) -> None:
    if fit.report.source.library:
        raise ByHand("a library makes the batches that would be cut")
    file, data = fit.data(change.data)
    name, tf = file.unused_name("trim_padding"), file.module_name("tensorflow", data)
    if (file, name) not in fit.script.written:
        fit.script.written.add((file, name))
        lines = change.function(name, tf)
        file.add_function([line.replace("    ", file.indent_unit()) for line in lines], data)
    file.append_to(data, f".map({name})")


def _sequence_length(fit: Fit, change: kinds.SequenceLength) -> None:
    """Set the length where the preprocessor is made, or else on the model's own."""
    file, call = fit.call()
    made = [
        other
        for other in file.calls()
        if "Preprocessor" in ast.unparse(other.func)
        and any(keyword.arg == "sequence_length" for keyword in other.keywords)
    ]
    if len(made) == 1:
        set_argument(fit, (file, made[0]), "sequence_length", change.length, was=change.was)
    elif model := fit.report.source.model:
        file.add_before(call, [f"{model}.preprocessor.sequence_length = {change.length}"])
    else:
        raise ByHand("the preprocessor could not be told in the source")


def _compile(fit: Fit, change: kinds.Compile) -> None:
    file, call = fit.script.find(fit.sites.compile)
    eagerly, jit = (file.argument(call, name) for name in ("run_eagerly", "jit_compile"))
    needs_jit_argument = change.jit or not change.was_eager
    if change.was_eager and eagerly is None and not change.jit:
        raise ByHand("something other than `compile` makes it run eagerly")
    if change.was_eager and isinstance(eagerly, ast.Constant):
        takes_its_place = change.jit and jit is None
        file.remove_keyword(call, "run_eagerly", "jit_compile=True" if takes_its_place else "")
        needs_jit_argument &= not takes_its_place
    elif change.was_eager and eagerly is not None:
        set_origin(fit, file, eagerly, False, True)
    if needs_jit_argument:
        set_argument(fit, (file, call), "jit_compile", change.jit, was=not change.jit)


def _background_checkpoints(fit: Fit) -> None:
    files = fit.modules("ModelCheckpoint")
    made = [
        (file, call)
        for file in files
        for call in file.calls()
        if name_of(call) == "ModelCheckpoint"
    ]
    if not made:
        raise ByHand("the `ModelCheckpoint` is not made in your own source")
    for file, call in made:
        file.replace(call.func, f"{file.module_name('keras_gpuwatch', call)}.BackgroundCheckpoint")


def _policy(fit: Fit, name: str) -> None:
    """Set the policy, and keep in float32 the last layer of its class before `compile`."""
    file, compiled = fit.script.find(fit.sites.compile)
    made = [
        call
        for call in file.calls()
        if name_of(call) == fit.sites.last_layer and call.lineno < compiled.lineno
    ]
    if not made:
        raise ByHand("the model's last layer could not be told in the source")
    last = max(made, key=file.start)
    file.set_argument(last, "dtype", '"float32"')
    keras = file.module_name("keras", last)
    file.add_after_imports(f'{keras}.mixed_precision.set_global_policy("{name}")', made[0])


def _batch_size(fit: Fit, change: kinds.BatchSize) -> None:
    """Set the batch size, and divide `steps_per_epoch` by as much.

    A setting may also give the steps of an epoch, so beside those it is left as it is.
    """
    site, position = fit.sites.fit, 2
    if change.position is not None:
        site, position = fit.stage("training", change.position), 0
    elif "training" in fit.sites.loaders:
        site, position = fit.sites.loaders["training"], 1
    file, call = fit.script.find(site)
    fit_file, fit_call = fit.call()
    steps = fit_file.argument(fit_call, "steps_per_epoch")
    given = file.argument(call, "batch_size", position)
    if steps is not None:
        fit_file.replace(steps, f"{_bracketed(fit_file, steps)} // {change.factor}")
    if given is None or isinstance(given, ast.Constant):
        file.set_argument(call, "batch_size", str(change.size), position)
        return
    if steps is None:
        with contextlib.suppress(ByHand):
            set_origin(fit, file, given, change.size, change.size // change.factor)
            return
    file.replace(given, f"{change.factor} * {_bracketed(file, given)}")


def _bracketed(file: SourceFile, node: ast.expr) -> str:
    is_simple = isinstance(node, (ast.Name, ast.Attribute, ast.Constant, ast.Call, ast.Subscript))
    return file.quote(node) if is_simple else f"({file.quote(node)})"
