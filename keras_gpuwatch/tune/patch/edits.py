"""Each kind of change as an edit. What is written must be what the trial applied."""

import ast
import itertools
from collections.abc import Callable

from keras_gpuwatch.diagnosis.changes.workers import keras_arguments
from keras_gpuwatch.record import changes as kinds
from keras_gpuwatch.record.changes import Change, Data
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.source import Site, Sites
from keras_gpuwatch.tune.patch.source_file import ByHand, SourceFile, name_of

_STEP_LIMITS = ("steps", "steps_per_epoch", "validation_steps")


class Editor:
    """Args:
    source: Returns a file for editing, or raises `ByHand`.
    """

    def __init__(self, sites: Sites, report: Report, source: Callable[[str], SourceFile]) -> None:
        self._sites, self._report, self._source = sites, report, source

    def make(self, change: Change) -> None:
        match change:
            case kinds.Workers():
                self._workers(change)
            case kinds.ParallelMap():
                self._parallel_map(change)
            case kinds.Move():
                self._move(change)
            case kinds.Cache():
                self._cache(change)
            case kinds.Prefetch(data):
                file, call = self._find(self._sites.fit, suits_all=True)
                code = f".prefetch({file.module_name('tensorflow', call)}.data.AUTOTUNE)"
                file.append_to(self._data(file, call, data), code)
            case kinds.NoAutotune(data):
                self._with_option(data, "options", "autotune.enabled = False", ".prefetch(2)")
            case kinds.ValidationBatch(size):
                file, call = self._find(self._sites.fit)
                file.set_argument(call, "validation_batch_size", str(size))
            case kinds.Compile():
                self._compile(change)
            case kinds.StepsPerExecution(count):
                self._steps_per_execution(count)
            case kinds.Policy(name):
                self._policy(name)
            case kinds.BatchSize():
                self._batch_size(change)
            case _:
                raise ByHand("it is no edit")

    def _find(
        self, site: Site | None, suits_all: bool = False, suits_both: bool = False
    ) -> tuple[SourceFile, ast.Call]:
        """A helper that several callers share is edited only where that is right for them all.

        Args:
            suits_all: The edit is right for any caller.
            suits_both: It is right if those are training and validation, which `verify` checks.
        """
        if site is None:
            raise ByHand("the call to change is not in your own source")
        file = self._source(site.file)
        call = file.call_at(site)
        function = file.function_of(call)
        paths = {site.file, getattr(self._sites.fit, "file", site.file)}
        callers = (
            sum(self._source(path).mentions(function.name) for path in paths) if function else 1
        )
        callers = 1 if function and function.name.startswith("__") else callers
        uses = [
            [self._sites.loaders.get(data), *self._sites.stages.get(data, ())]
            for data in ("training", "validation")
        ]
        callers = max(callers, site.runs) if any(site in own for own in uses) else callers
        is_of_both = all(site in own for own in uses) and callers <= 2
        if callers > 1 and not suits_all and not (suits_both and is_of_both):
            owner = f"`{function.name}`" if function else "that line"
            raise ByHand(f"{owner} also serves another caller, for which the edit may be wrong")
        return file, call

    def _stage(self, data: Data, position: int) -> Site | None:
        stages = self._sites.stages.get(data, ())
        return stages[position] if position < len(stages) else None

    def _data(self, file: SourceFile, fit: ast.Call, data: Data) -> ast.expr:
        first = 1 if name_of(fit) == "try_changes" else 0
        found = file.argument(fit, *(("x", first) if data == "training" else ("validation_data",)))
        if found is None or name_of(fit) not in ("fit", "try_changes"):
            raise ByHand("the data could not be told among the arguments of `fit`")
        return found

    def _workers(self, change: kinds.Workers) -> None:
        inputs = self._report.inputs
        loader = inputs.loader if change.data == "training" else inputs.validation_loader
        if loader and loader.kind == "DataLoader":
            file, call = self._find(self._sites.loaders.get(change.data), suits_both=True)
            file.set_argument(call, "num_workers", str(change.count), 5)
        elif self._report.environment.settings.keras2:
            file, call = self._find(self._sites.fit)
            for name, value in keras_arguments(change).items():
                file.set_argument(call, name, str(value))
        else:
            file, call = self._find(self._sites.fit)
            data, lines = self._data(file, call, change.data), []
            name = file.quote(data)
            if not isinstance(data, (ast.Name, ast.Attribute)):
                name = file.unused_name("train_data" if change.data == "training" else "val_data")
                lines.append(f"{name} = {file.quote(data)}")
                file.replace(data, name)
            lines += [f"{name}.{key} = {value}" for key, value in keras_arguments(change).items()]
            if change.builds_first:
                why = "or Keras builds it by reading ahead, and skips batches"
                lines.append(
                    f"{self._report.source.model or 'model'}.test_on_batch(*{name}[0])  # {why}"
                )
            file.add_before(call, lines)
        if change.torch_threads:
            file, call = self._find(self._sites.fit)
            file.add_before(
                call, [f"{file.module_name('torch', call)}.set_num_threads({change.torch_threads})"]
            )

    def _parallel_map(self, change: kinds.ParallelMap) -> None:
        site = self._stage(change.data, change.position)
        file, call = self._find(site, suits_all=True)
        function = file.function_of(call)
        given = {one.arg for one in function.args.args} if function else set()
        if any(getattr(one, "id", None) in given for one in call.args[:1]):  # others pass their own
            self._find(site, suits_both=True)
        value = (
            f"{file.module_name('tensorflow', call)}.data.AUTOTUNE"
            if change.calls < 0
            else str(change.calls)
        )
        file.set_argument(call, "num_parallel_calls", value, 1 if name_of(call) == "map" else 3)
        if change.threads:
            name = "threads" if change.data == "training" else "val_threads"
            self._with_option(
                change.data, name, f"threading.private_threadpool_size = {change.threads}"
            )

    def _with_option(self, data: Data, name: str, setting: str, first: str = "") -> None:
        file, call = self._find(self._sites.fit, suits_all=True)
        name = file.unused_name(name)
        file.add_before(
            call,
            [
                f"{name} = {file.module_name('tensorflow', call)}.data.Options()",
                f"{name}.{setting}",
            ],
        )
        file.append_to(self._data(file, call, data), f"{first}.with_options({name})")

    def _cache(self, change: kinds.Cache) -> None:
        """Before the next call it touches no other branch of the pipeline, so that goes first."""
        own, following = (self._stage(change.data, change.position + n) for n in (0, 1))
        is_last = change.position == len(self._sites.stages.get(change.data, ())) - 1
        following = None if following and following.name == "concatenate" else following
        fit_file, fit = self._find(self._sites.fit, suits_all=True)
        name = fit_file.quote(self._data(fit_file, fit, change.data))
        if change.batch and f"len({name})" in fit_file.text:
            raise ByHand(f"the script takes `len({name})`, which is unknown after an `unbatch`")
        reasons = []
        for suits_both, site in itertools.product(
            (False, not change.shuffle), (following, own, is_last and self._sites.fit)
        ):
            try:
                file, call = self._find(site, suits_both=suits_both) if site else (None, None)
            except ByHand as why:
                reasons.append(why)
                continue
            if file and call:
                if site is following:
                    return file.insert_before(call, change.code)
                return file.append_to(
                    call if site is own else self._data(file, call, change.data), change.code
                )
        raise next(iter(reasons), ByHand("the stage is inside a library's helper"))

    def _move(self, change: kinds.Move) -> None:
        sites = (self._stage(change.data, n) for n in range(change.before, change.position + 1))
        files, calls = zip(*(self._find(site, suits_both=True) for site in sites), strict=True)
        file, statements = (
            files[0],
            list(dict.fromkeys(map(files[0].statement_of, calls))) if len(set(files)) == 1 else [],
        )
        names = {
            ast.unparse(one.targets[0]) if isinstance(one, ast.Assign) else None
            for one in statements
        }
        blocks = {next(file.ancestors(one)) for one in statements}
        if len(statements) != 1 and (len(names) != 1 or None in names or len(blocks) != 1):
            raise ByHand("other code may use the dataset between those two stages")
        code = file.remove_method(calls[-1])
        if change.count is not None and change.count != self._report_stage_size(change):
            code = f".skip({change.count})"
        file.insert_before(calls[0], code)

    def _report_stage_size(self, change: kinds.Move) -> int | None:
        return self._report.inputs.loader.stages[change.position].size

    def _compile(self, change: kinds.Compile) -> None:
        file, call = self._find(self._sites.compile)
        runs_eagerly, has_jit = (
            file.argument(call, name) is not None for name in ("run_eagerly", "jit_compile")
        )
        if runs_eagerly:
            file.remove_keyword(
                call, "run_eagerly", "jit_compile=True" if change.jit and not has_jit else ""
            )
        elif change.was_eager and not change.jit:
            raise ByHand("something other than `compile` makes it run eagerly")
        elif not change.jit:
            file.set_argument(call, "jit_compile", "False")
        if change.jit and (has_jit or not runs_eagerly):
            file.set_argument(call, "jit_compile", "True")

    def _steps_per_execution(self, count: int) -> None:
        file, call = self._find(self._sites.compile)
        fit_file, fit = self._find(self._sites.fit, suits_all=True)
        for other in (one for one in (*file.calls(), *fit_file.calls()) if one is not fit):
            is_keras_call = name_of(other) in ("fit", "evaluate", "predict")
            if is_keras_call and any(one.arg in _STEP_LIMITS for one in other.keywords):
                raise ByHand(f"it may change how many steps line {other.lineno} runs")
        file.set_argument(call, "steps_per_execution", str(count))

    def _policy(self, name: str) -> None:
        """The model's last layer is taken to be the last of its class before `compile`."""
        file, compiled = self._find(self._sites.compile)
        made = [one for one in file.calls() if name_of(one) == self._sites.last_layer]
        if not (made := [one for one in made if one.lineno < compiled.lineno]):
            raise ByHand("the model's last layer could not be told in the source")
        last = max(made, key=lambda one: (one.lineno, one.col_offset))
        file.set_argument(last, "dtype", '"float32"')
        keras = file.module_name("keras", last)
        file.add_after_imports(f'{keras}.mixed_precision.set_global_policy("{name}")', made[0])

    def _batch_size(self, change: kinds.BatchSize) -> None:
        site, position = self._sites.fit, 2
        if change.position is not None:
            site, position = self._stage("training", change.position), 0
        elif "training" in self._sites.loaders:
            site, position = self._sites.loaders["training"], 1
        file, call = self._find(site, suits_both=True)
        fit_file, fit = self._find(self._sites.fit)
        given = file.argument(call, "batch_size", position)
        if given is None or isinstance(given, ast.Constant):
            file.set_argument(call, "batch_size", str(change.size), position)
        else:
            file.replace(given, f"{change.factor} * {_bracketed(file, given)}")
        if steps := fit_file.argument(fit, "steps_per_epoch"):
            fit_file.replace(steps, f"{_bracketed(fit_file, steps)} // {change.factor}")


def _bracketed(file: SourceFile, node: ast.expr) -> str:
    is_simple = isinstance(node, (ast.Name, ast.Attribute, ast.Constant, ast.Call, ast.Subscript))
    return file.quote(node) if is_simple else f"({file.quote(node)})"


def other_fits(file: SourceFile, site: Site) -> bool:
    """Whether the file seems to fit a Keras model again, after that call."""
    fit = file.call_at(site)
    function = file.function_of(fit)
    callers = [one for one in file.calls() if function and name_of(one) == function.name]
    in_loop = any(
        isinstance(node, (ast.For, ast.While, ast.ListComp))
        for one in (fit, *callers)
        for node in file.ancestors(one)
    )
    later = [one for one in file.calls() if name_of(one) == "fit" and one.lineno > fit.lineno]
    like_keras = (
        ast.dump(one.func) == ast.dump(fit.func) or any(k.arg == "epochs" for k in one.keywords)
        for one in later
    )
    return in_loop or len(callers) > 1 or any(like_keras)
