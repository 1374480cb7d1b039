"""A layer, loss or metric that takes much of the step for what it is, or need not run."""

import collections
from collections.abc import Iterator

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.causes import Advice, Cause, Cost, Part
from keras_gpuwatch.diagnosis.changes.advice import unless_refused
from keras_gpuwatch.diagnosis.changes.model import jit_compile, no_jit_compile
from keras_gpuwatch.diagnosis.facts import (
    compute_s,
    epoch_steps,
    fits_in_memory,
    in_mib,
    is_on_gpu,
    is_worth,
    listed,
    then_verify,
)
from keras_gpuwatch.diagnosis.where import costliest_op, op_name, trial_tells
from keras_gpuwatch.record.devices import ModelTraits
from keras_gpuwatch.record.model import FrozenPart, LayerTime, scaled_to
from keras_gpuwatch.record.report import Report

_WITH_OPS = "Write it with `keras.ops`, on the whole batch at once."
_ON_CUDNN = ("LSTM", "GRU", "Bidirectional")
_RECURRENT = (*_ON_CUDNN, "RNN", "SimpleRNN")
FUSED_IN_TORCH = {
    "GroupNormalization": "group_norm",
    "LayerNormalization": "layer_norm",
    "RMSNormalization": "rms_norm",
}


def to_pipeline(names: list[str], augments: bool) -> str:
    """Say how to move layers out of the model, into its input pipeline."""
    call = "layer(x, training=True)" if augments else "layer(x)"
    where = "all data, in validation and in serving too"
    if augments:
        where = "the training data only"
    return (
        f"Take {listed(names)} out of the model, and apply {'each' if len(names) > 1 else 'it'} to "
        f"{where}, after any cache, with `.map(lambda x, y: ({call}, y), tf.data.AUTOTUNE)`."
    )


def costly_layers(report: Report) -> Iterator[Cause]:
    """Find each layer, loss or metric that takes much of the step for a known reason."""
    traits = report.devices.model
    step_ms = sum(row.total_ms for row in report.layer_times)
    if traits is None or not step_ms:
        return
    for row in report.layer_times:
        share = row.total_ms / step_ms
        lost_s = share * compute_s(report)
        if share < thresholds.COSTLY_PART or not is_worth(report, lost_s):
            continue
        if (found := _waste(report, traits, row)) is not None:
            why, fix = found
            yield Cause(
                "costly_layer",
                f"{_subject(traits, row)} {share:.0%} of a step's compute{why}."
                + costliest_op(report, row.name),
                Advice(fix),
                lost_s,
                Cost.REMARK if _only_waits(report, row, share) else Cost.BOUND,
                Part.STEP,
                {"layer": row.name, "kind": row.kind, "ms": row.total_ms},
            )


def costly_op(report: Report) -> Iterator[Cause]:
    """Find an op that takes much of the step, for no known reason, and is no stock layer's."""
    op = next(iter(report.costly_ops), None)
    traits = report.devices.model
    if op is None or op.share < thresholds.COSTLY_PART or any(costly_layers(report)):
        return
    is_users = op.place is not None or (traits is not None and op.owner in traits.own_layers)
    lost_s = op.share * compute_s(report)
    if not is_worth(report, lost_s) or not (is_users or op.owner in (None, "loss")):
        return
    owner = f"It belongs to `{op.owner}`."
    if op.owner is None:
        named = ""
        if op.scope and not op.place:
            named = f" The capture calls it `{op.scope}`."
        owner = f"It lies outside any layer.{named}"
    fix = "See whether each step needs that op, and at that size."
    advice = Advice(fix)
    if unless_refused(no_jit_compile, report):
        advice = Advice(f"{fix} {trial_tells(report, 'the step without XLA')}", "no_jit_compile")
    # Without layers to go by, as in a hand-written model, it may well be the model's own work.
    is_apart = bool(report.layer_times) and op.owner in (None, "loss")
    yield Cause(
        "costly_op",
        f"{op.share:.0%} of a step's compute goes to the op {op_name(op)}. {owner}",
        advice,
        lost_s,
        Cost.ESTIMATE if is_apart else Cost.REMARK,
        Part.STEP,
        {"op": op.name, "shape": op.shape, "owner": op.owner, "place": op.place},
    )


def costly_optimizer(report: Report) -> Iterator[Cause]:
    """Find an optimizer that takes most of the step.

    Its work is spread over many like ops, so no one of them stands out.
    """
    rows = report.layer_times
    compute_ms = report.step_ms.compute or 0.0
    if not rows or rows[0].kind != "optimizer" or compute_ms <= thresholds.SHORT_STEP_MS:
        return
    share = rows[0].total_ms / (sum(row.total_ms for row in rows) or 1.0)
    if share >= 2 * thresholds.COSTLY_PART and is_worth(report, share * compute_s(report)):
        yield Cause(
            "costly_layer",
            f"The optimizer takes {share:.0%} of a step's compute."
            + costliest_op(report, rows[0].name),
            Advice(
                "It has as much to do for a small batch as for a large one. Fewer weights, or "
                "fewer and larger batches, would shorten it. Either changes training."
            ),
            share * compute_s(report),
            Cost.REMARK,
            Part.STEP,
            {"layer": rows[0].name, "kind": "optimizer", "ms": rows[0].total_ms},
        )


def _subject(traits: ModelTraits, row: LayerTime) -> str:
    """Return the beginning of a sentence on a row, such as "The loss takes"."""
    if row.kind == "metrics":
        among = ""
        if traits.own_metrics:
            among = f", among them {listed(traits.own_metrics)},"
        return f"The metrics{among} take"
    if row.kind == "loss":
        return "The loss takes"
    return f"The {row.kind} layer `{row.name}` takes"


def _waste(report: Report, traits: ModelTraits, row: LayerTime) -> tuple[str, str] | None:
    """Return why the row costs more than it should, and the fix.

    A merely large layer has neither.
    """
    in_python = _is_in_python(row)
    loops = _loops_over_items(report, row)
    why = ""
    if in_python:
        why = ", in Python code inside the step"
    elif loops:
        why = ", in a loop over the batch's items"
    # Before 0.4.0, whatever lay outside all scopes was put down to the metrics.
    is_known = (
        traits.own_metrics or report.costly_ops or report.environment.settings.backend == "torch"
    )
    if row.kind == "metrics" and is_known and (traits.own_metrics or why or row.total_ms >= 1):
        return why, (
            "Take the costly metric out of the training step, and compute it now and then, as on "
            "`model.predict(validation)`. Callbacks that monitor it need another figure."
        )
    if row.name in traits.augmenting:
        return ", for augmentation inside the model", to_pipeline([row.name], augments=True)
    if in_python or (loops and row.kind == "loss" and traits.own_loss):
        return why, then_verify(report, _WITH_OPS)
    on_host = is_on_gpu(report) and row.host_ms >= row.total_ms / 2
    if on_host and row.kind.startswith(("Text", "String", "Hash", "IntegerLookup")):
        return ", on the CPU while the GPU waits", to_pipeline([row.name], augments=False)
    return None


def _is_in_python(row: LayerTime) -> bool:
    return row.python_ms >= row.total_ms / 2


def _loops_over_items(report: Report, row: LayerTime) -> bool:
    """Whether a row's most repeated op runs a whole number of times for each sample."""
    size = report.environment.settings.batch_size or 0
    turns = row.repeats / size if size >= thresholds.LOOP_TURNS else 0.0
    return turns > 0.5 and abs(turns - round(turns)) <= max(1 / size, 0.05)  # a few may be lost


def _only_waits(report: Report, row: LayerTime, share: float) -> bool:
    """Whether a row's Python mostly sleeps.

    Python that keeps no core busy is waiting for something that we cannot judge.
    """
    load = report.inputs.load
    if load is None or not _is_in_python(row):
        return False
    in_step = share * (1 - (report.input_wait_share or 0.0))
    return load.process_cores - (load.loader_cores or 0.0) < in_step / 2


def small_ops(report: Report) -> Iterator[Cause]:
    """Find layers that run as many small ops.

    Layers of one class count together, since one edit mends them all.
    """
    traits = report.devices.model
    rows = scaled_to(report.layer_times, report.step_ms.compute)
    if traits is None or report.environment.settings.eager:
        return
    by_kind = collections.defaultdict(list)
    for row in rows:
        if row.total_ms and not _is_in_python(row) and row.name not in traits.augmenting:
            by_kind[row.kind].append(row)
    for kind, alike in by_kind.items():
        share = sum(row.total_ms for row in alike) / sum(row.total_ms for row in rows)
        lost_s = share * compute_s(report)
        ops = sum(row.ops for row in alike)
        if share < thresholds.COSTLY_PART or not is_worth(report, lost_s):
            continue
        if (found := _many_ops(report, traits, alike[0])) is not None:
            why, advice, cost = found
            names = [row.name for row in alike]
            subject = f"layer `{names[0]}` takes"
            if len(names) > 1:
                subject = f"layers {listed(names)} take"
            summary = f"The {kind} {subject} {share:.0%} of a step's compute, {why}."
            if ops >= thresholds.LOOP_TURNS:
                summary += f" That is at least {ops:,} ops in a step."
            evidence = {"layers": names, "kind": kind, "ops": ops}
            yield Cause("small_ops", summary, advice, lost_s, cost, Part.STEP, evidence)


def _many_ops(
    report: Report, traits: ModelTraits, row: LayerTime
) -> tuple[str, Advice, Cost] | None:
    """Return why a layer has so many, and the remedy on this backend.

    Without a remedy, it is no fault.
    """
    is_own = row.name in traits.own_layers
    is_recurrent = row.kind in _RECURRENT
    fused = None
    if report.environment.settings.backend == "torch":
        fused = FUSED_IN_TORCH.get(row.kind)
    if fused and row.ops >= thresholds.PARTS_OF_AN_OP:
        fix = (
            f"Write a layer with the same weights that calls `torch.nn.functional.{fused}`, which "
            "does it in one. Give it the same epsilon, and the axes in torch's order."
        )
        return "put together from many ops", Advice(then_verify(report, fix)), Cost.ESTIMATE
    if is_own and not is_recurrent and _loops_over_items(report, row):
        return (
            "in a loop over the batch's items",
            Advice(then_verify(report, _WITH_OPS)),
            Cost.BOUND,
        )
    are_small = row.ops >= thresholds.MANY_OPS and row.total_ms <= thresholds.SMALL_OP_MS * row.ops
    is_stock = row.kind in _ON_CUDNN and not is_own
    if (
        is_stock
        and row.ops >= thresholds.MANY_OPS
        and report.environment.settings.backend == "torch"
    ):
        fix = (
            "torch's own `torch.nn.LSTM` and `torch.nn.GRU` run a whole sequence in one op. Call "
            "one from a layer of your own, which starts from other weights, or time the same "
            "script with another `KERAS_BACKEND`."
        )
        return "in a Python loop over the time steps", Advice(fix), Cost.ESTIMATE
    if not are_small or not (is_own or is_recurrent) or (is_stock and is_on_gpu(report)):
        return None
    shape = next(iter(report.inputs.batch_shapes), ())
    if is_recurrent and shape[2:] == (1,) and (shape[1] or 0) >= thresholds.LONG_SEQUENCE:
        fix = (
            "If that is not what you meant, reshape each sample into fewer time steps of several "
            "numbers, or put a strided `Conv1D` before the layer. Either changes the model."
        )
        why = f"as a batch has the shape {shape}: each single number is a time step"
        return why, Advice(fix), Cost.ESTIMATE
    if not unless_refused(jit_compile, report):
        return None
    compiled = Advice(
        "XLA can merge small ops, but it can also be many times slower, so do not turn it on "
        f"unmeasured. {trial_tells(report, 'it')}",
        "jit_compile",
    )
    why = "in small ops, started one by one"
    if is_recurrent:
        why = "in small ops for each time step"
    return why, compiled, Cost.REMARK if is_stock else Cost.ESTIMATE


def frozen_layers(report: Report) -> Iterator[Cause]:
    """Find frozen layers that work out the same output again in every epoch."""
    part = report.frozen
    rows = report.layer_times
    loader = report.inputs.loader
    epochs = report.environment.settings.epochs or 1
    frozen_ms = sum(row.frozen_ms for row in rows)
    comes_out = _comes_out(report)
    if part is None or not frozen_ms or epochs < 2 or comes_out == "fresh":
        return
    share = frozen_ms / sum(row.total_ms for row in rows)
    is_one_pass = loader.continues and not any(stage.kind == "Repeat" for stage in loader.stages)
    if share < thresholds.FROZEN_SHARE or is_one_pass:
        return
    # They run once more, and smaller batches also shorten what lies around the layers.
    around_ms = sum(row.total_ms for row in rows if row.kind == "other")
    lost_s = share * compute_s(report) * (1 - 1 / epochs + around_ms / frozen_ms)
    lost_s += (report.time_s.validation or 0.0) + (report.time_s.input_wait or 0.0)
    summary = f"Frozen layers take {share:.0%} of a step's compute, "
    fix = _once(report, part)
    cost = Cost.BOUND
    if comes_out == "same":
        summary += f"and work out the same output for each sample in each of {epochs} epochs."
    else:
        summary += f"in each of {epochs} epochs. Whether your loader augments was not seen."
        fix = f"If it does, there is nothing to gain. If not: {fix}"
        cost = Cost.REMARK
    if is_worth(report, share * compute_s(report)):
        evidence = {"frozen_share": share, "last_frozen": list(part.last)}
        yield Cause(
            "frozen_layers",
            summary,
            Advice(fix),
            lost_s,
            cost,
            Part.STEP,
            evidence,
            owned_s=share * compute_s(report),
        )


def _comes_out(report: Report) -> str | None:
    """Whether the model gets the "same" samples in every epoch, or "fresh" ones."""
    loader, samples = report.inputs.loader, report.inputs.samples
    if samples and samples.each_epoch:
        return samples.each_epoch
    if any(stage.is_random for stage in loader.stages):
        return "fresh"
    is_all_seen = loader.kind in ("arrays", "tf.data")
    if is_all_seen and not any(stage.calls_python for stage in loader.stages):
        return "same"
    return None


def _once(report: Report, part: FrozenPart) -> str:
    """Say how to compute the frozen layers' output once, and how much room it takes."""
    model = report.source.model or ""
    if not model.isidentifier():
        model = "model"
    text = (
        f"Compute their output once. Split the model after {listed(part.last)}, call the first "
        "part's `predict` on the data, and fit the second part on that, with the same layers."
    )
    if part.output_code:
        text = (
            f"Compute their output once: `cut = {model}{part.output_code}`, then `features = "
            f"keras.Model({model}.inputs, cut).predict(x)`. Compile `keras.Model(cut, "
            f"{model}.outputs)`, which shares the weights, and fit that on the features."
        )
    if report.inputs.loader.kind != "arrays":
        text += " Take the samples and their labels from one and the same pass over the data."
    if report.time_detail.validation:
        text += " Do the same for the validation data."
    if part.sample_mib and (size := report.environment.settings.batch_size):
        steps = report.environment.settings.steps_per_epoch or report.time_detail.first_epoch_steps
        mib = part.sample_mib * size * (steps or epoch_steps(report))
        so_far = "" if steps else ", for the samples seen so far"
        text += f" The features take {in_mib(mib)}{so_far}"
        text += "." if fits_in_memory(report, mib) else ", so keep them on disk."
    return then_verify(report, text)
