"""Whether two stored fits are the same job, did the same work, and trained the same.

A report has no samples and only one run, so it can never show that two fits are `equivalent`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from keras_gpuwatch.diagnosis.facts import batch_shape, epoch_steps, is_on_gpu
from keras_gpuwatch.diagnosis.sameness.evidence import Evidence
from keras_gpuwatch.diagnosis.sameness.losses import runs_agree
from keras_gpuwatch.record.observation import Run
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.record.trials import Sameness

_GROWING_EPOCHS = 2  # after these, the allowance for rounding grows no further
_CLEAR_GAP = 0.05  # of the first epoch's loss. A smaller one may come from threads or a GPU


def why_other_jobs(old: Report, new: Report) -> str | None:
    """Return a clause that shows these to be different jobs, or None if they can be one job."""
    if old.kind != new.kind:
        return f"one is a call of `{old.kind}`, and the other of `{new.kind}`"
    was, now = _model(old), _model(new)
    if was is None or now is None:
        return _why_other_loops(old, new)
    if was.size == now.size or _train_the_same_weights(old, new):
        return None
    return f"one model has {was.description}, and the other {now.description}"


def why_models_differ(old: Report, new: Report) -> str | None:
    """For two fits of one job, return a sentence on the frozen layers that only one of them has."""
    was, now = _model(old), _model(new)
    if was is None or now is None or was.size == now.size:
        return None
    return (
        f"The model had {was.description}, and now has {now.description}. The weights that train "
        "are as many and as large, so only frozen layers differ. Any time that went into "
        "computing their output beforehand is in neither fit."
    )


def did_same_work(old: Report, new: Report) -> bool:
    """Whether they went over as many samples. An epoch's last batch may be short, or dropped."""
    sizes = _batch_sizes(old, new)
    if not all(sizes) or sizes[0] == sizes[1]:
        return old.steps == new.steps
    epochs = old.time_detail.epochs
    gap = abs(old.steps * sizes[0] - new.steps * sizes[1])
    return epochs == new.time_detail.epochs and gap < max(epochs, 1) * max(sizes)


def work_ratio(old: Report, new: Report) -> float:
    """Return the samples of `new` for each one of `old`. Both have steps."""
    if did_same_work(old, new):
        return 1.0
    sizes = _batch_sizes(old, new)
    return new.steps / old.steps * (sizes[1] / sizes[0] if all(sizes) else 1.0)


def judge_reports(old: Report, new: Report) -> Sameness:
    training, why, _ = next(_differences(old, new), None) or _by_losses(old, new)
    return Sameness(training, f"{why[0].upper()}{why[1:]}.")


class _Model(NamedTuple):
    size: tuple[int, int]  # the parameters of the layers that are listed, and how many are not
    description: str


def _model(report: Report) -> _Model | None:
    """Return what a report shows of its model. A large one's list of layers is cut short."""
    placement = report.devices.placement
    if placement is None or not (parameters := sum(layer.parameters for layer in placement.layers)):
        return None
    largest = sorted(placement.layers, key=lambda layer: -layer.parameters)
    kinds = list(dict.fromkeys(layer.kind for layer in largest))
    count = f"over {parameters:,}" if placement.layers_omitted else f"{parameters:,}"
    description = f"{count} parameters ({', '.join(kinds[:3])})"
    return _Model((parameters, placement.layers_omitted), description)


def _train_the_same_weights(old: Report, new: Report) -> bool:
    """Whether their trainable weights are known to be as many, and to have as many bytes."""
    was, now = (
        (report.environment.settings.weight_tensors, report.memory.gradients_mib)
        for report in (old, new)
    )
    return all(was) and was == now


def _why_other_loops(old: Report, new: Report) -> str | None:
    """Tell two jobs apart where a model was not seen, as in a hand-written loop."""
    was, now = ([shape[1:] for shape in report.inputs.batch_shapes] for report in (old, new))
    if was and now and was != now:
        return f"one has batches of shape {batch_shape(old)}, and the other {batch_shape(new)}"
    places = old.source.place, new.source.place
    if places[0] != places[1] and not did_same_work(old, new):
        lengths = f"{old.steps:,} and {new.steps:,} steps"
        return f"they come from different lines, have {lengths}, and show no model in common"
    return None


def _batch_sizes(old: Report, new: Report) -> tuple[int, int]:
    """Return both fits' batch sizes, with 0 for one that is unknown.

    With several steps per execution, a stored size may be their mean, which one short batch lowers.
    """
    was, now = (max(report.environment.settings.batch_size or 0, 0) for report in (old, new))
    larger = max(was, now)
    with_smaller = new if now < was else old
    averaged = min(with_smaller.environment.settings.steps_per_execution, epoch_steps(old))
    if old.steps == new.steps and averaged > 1 and abs(was - now) < larger / averaged + 1:
        return larger, larger
    return was, now


def _differences(old: Report, new: Report) -> Iterator[Evidence]:
    if why := why_other_jobs(old, new):
        yield Evidence("different", why)
    if old.kind != "fit":
        yield Evidence("unknown", f"`{old.kind}` does not train")
    before, after = old.environment.settings, new.environment.settings
    for name, was, now in (
        ("the batch size", *_batch_sizes(old, new)),
        ("the dtype policy", before.dtype_policy, after.dtype_policy),
        ("the number of planned epochs", before.epochs, after.epochs),
    ):
        if was and now and was != now:
            yield Evidence("different", f"{name} is {now}, where it was {was}")
    if not (old.complete and new.complete):
        yield Evidence("unknown", "one of the fits did not finish")
    if old.steps != new.steps and old.time_detail.epochs == new.time_detail.epochs:
        yield Evidence("different", f"it takes {new.steps:,} steps, where it took {old.steps:,}")


def _by_losses(old: Report, new: Report) -> Evidence:
    """Judge two fits with the same settings by the losses of their epochs."""
    if not (_has_losses(old) and _has_losses(new)):
        return Evidence("unknown", "a report holds no losses, as in those from before 0.3.0")
    if any(epoch.diverged for epoch in old.losses):
        return Evidence("unknown", "the fit before has no finite loss to compare")
    if bad := next((epoch for epoch in new.losses if epoch.diverged), None):
        return Evidence("different", f"the loss is no longer finite in epoch {bad.epoch}")
    if any(
        (was.val_loss is None) != (now.val_loss is None)
        for was, now in zip(old.losses, new.losses, strict=False)
    ):
        return Evidence("different", "one fit is validated in epochs in which the other is not")
    gaps = list(_gaps(old, new))
    if not gaps and (old.steps, old.losses[-1].epoch) == (new.steps, new.losses[-1].epoch):
        return Evidence("identical", "both fits have the same steps and the same losses")
    seeds = old.environment.settings.seed, new.environment.settings.seed
    if seeds[0] is None or seeds[0] != seeds[1]:
        why = "the fits did not start from one seed (`keras.utils.set_random_seed`)"
        return Evidence("unknown", f"{why}, so their losses cannot be compared")
    if not gaps:
        return Evidence("different", f"it takes {new.steps:,} steps, where it took {old.steps:,}")
    clear = [clause for clause, is_clear in gaps if is_clear]
    if clear and _draws(old) == _draws(new):
        return Evidence("different", f"from the same seed, {clear[0]}")
    why = "rounding, another order of the samples or other random draws could explain that"
    clause = clear[0] if clear else gaps[0][0]
    return Evidence("unknown", f"{clause}, but {why}")


def _has_losses(report: Report) -> bool:
    return any(epoch.loss is not None or epoch.diverged for epoch in report.losses)


def _gaps(old: Report, new: Report) -> Iterator[tuple[str, bool]]:
    """Yield a clause on each loss that differs beyond rounding, and whether the gap is clear."""
    on_gpu = is_on_gpu(old) or is_on_gpu(new)
    scale = next((abs(epoch.loss) for epoch in old.losses if epoch.loss), 0.0)
    for position, (before, after) in enumerate(zip(old.losses, new.losses, strict=False)):
        if before.epoch != after.epoch:
            continue
        earlier = (0.0,) * min(position, _GROWING_EPOCHS)
        for name in ("loss", "val_loss"):
            was, now = getattr(before, name) or 0.0, getattr(after, name) or 0.0
            if not runs_agree(Run((*earlier, was), (), 0.0), Run((*earlier, now), (), 0.0), on_gpu):
                clause = f"epoch {after.epoch}'s `{name}` is {now:.5g}, where it was {was:.5g}"
                yield clause, abs(now - was) > _CLEAR_GAP * scale


def _draws(report: Report) -> object:
    """Return what decides the order of the samples and the random draws, besides the seed."""
    settings, loader = report.environment.settings, report.inputs.loader
    stages = [(stage.kind, stage.size, stage.parallel_calls) for stage in loader.stages]
    step = settings.backend, settings.keras2, settings.jit_compile, settings.eager
    return step, is_on_gpu(report), loader.kind, loader.workers, loader.processes, stages
