"""Compares what two versions compute from the same weights and the same batches."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_gpuwatch.diagnosis.sameness.evidence import Evidence, is_beyond_chance
from keras_gpuwatch.record.observation import Computation, Run

# Relative, for the first epoch of a run. A GPU's TF32 products differ from kernel to kernel.
_CPU_ROUNDING = 1e-4
_GPU_ROUNDING = 2e-3
_MOVED_ROUNDING = 0.02  # Adam makes full steps of gradients that are only rounding
_NOISE_MARGIN = 10  # one nudged run is a single draw of the noise, and may be a small one
_HALF_PRECISION = 0.05  # how far 16-bit arithmetic may move a first loss


def runs_agree(first: Run, second: Run, on_gpu: bool) -> bool:
    """Whether they are the same to rounding, which grows from one epoch to the next."""
    if len(first.losses) != len(second.losses):
        return False
    return bool((np.abs(_figures(first) - _figures(second)) <= _rounding(first, on_gpu)).all())


def compare_losses(
    before: Computation, after: Computation, is_same_code: bool, may_draw_otherwise: bool
) -> Iterator[Evidence]:
    """Yield what the seeded runs show.

    Args:
        is_same_code: Whether the model, its losses and its optimizer are known to be the same.
        may_draw_otherwise: Whether they are compiled in ways that draw other numbers from a seed.
    """
    first = before.runs[0]
    if not all(map(math.isfinite, first.losses)) or not first.losses:
        yield Evidence("unknown", "the original gives no finite loss to compare")
        return
    runs = after.runs
    if after.own_run and (not runs or runs_agree(first, after.own_run, before.on_gpu)):
        runs = (after.own_run,)
    if not np.allclose(first.learning_rates, runs[0].learning_rates, rtol=1e-4, atol=0):
        old, new = (
            ", ".join(f"{rate:.3g}" for rate in run.learning_rates) for run in (first, runs[0])
        )
        yield Evidence("different", f"the learning rate goes {new}, where it went {old}")
    if first.drew_random and not runs[0].drew_random:
        why = "Python that drew random numbers at each step now runs only once"
        yield Evidence("different", why)
    if runs_agree(first, runs[0], before.on_gpu):
        return
    if found := _disagreement(before, after, runs, is_same_code, may_draw_otherwise):
        is_slight = _first_losses_agree(before, after, _HALF_PRECISION)
        yield found._replace(topic="precision" if is_slight else None)


def compare_validation(before: Computation, after: Computation) -> Iterator[Evidence]:
    """Yield how the figures differ that both gave for the same samples and weights."""
    for name, was in before.validation.items():
        now = after.validation.get(name, was)
        tolerance = 10 * _rounding_share(before.on_gpu) * abs(was)
        if name != "loss":  # a score that counts can gain or lose one sample to rounding
            tolerance += 0.01
        if abs(now - was) > tolerance:
            why = (
                f"from the same weights, validation's `{name}` is {now:.4g}, where it was {was:.4g}"
            )
            is_slight = abs(now - was) <= tolerance + _HALF_PRECISION * abs(was)
            yield Evidence("different", why, "precision" if is_slight else None)


def compare_padding(before: Computation, after: Computation) -> Iterator[Evidence]:
    """Yield whether the same samples give another loss now that they are padded otherwise."""
    was, now = before.padded_loss, after.padded_loss
    if was is None or now is None:
        yield Evidence(
            "unknown", "the batches have other shapes, and their losses were not compared"
        )
    elif not math.isclose(was, now, rel_tol=_rounding_share(before.on_gpu)):
        yield Evidence("different", f"with this padding the loss is {now:.5g}, and not {was:.5g}")
    elif after.own_run and not runs_agree(before.runs[0], after.own_run, before.on_gpu):
        why = "with this padding, random layers such as dropout get other draws"
        yield Evidence("equivalent", why)


def _disagreement(
    before: Computation,
    after: Computation,
    runs: tuple[Run, ...],
    is_same_code: bool,
    may_draw_otherwise: bool,
) -> Evidence | None:
    """Say what it means that the seeded runs differ. Statistics can only refute sameness."""
    first, nudged = before.runs[0], before.nudged or before.runs[0]
    if len(runs[0].losses) != len(first.losses) or not np.isfinite(_figures(runs[0])).all():
        return Evidence("different", "the loss is no longer finite")
    noise = _NOISE_MARGIN * np.max(
        np.abs(_figures(nudged) / _sizes(first) - np.sign(_figures(first)))
    )
    gaps = np.abs(_figures(runs[0]) - _figures(first))
    is_noise = bool((gaps <= _rounding(first, before.on_gpu) + noise * _sizes(first)).all())
    old_step, new_step = before.first_step, after.first_step
    if is_noise and old_step and new_step and runs_agree(old_step, new_step, before.on_gpu):
        return None
    if is_noise and is_same_code:
        return Evidence("equivalent", "the losses differ no more than the original's own do")
    if not is_noise and (refuted := _beyond_chance(before, runs)):
        return refuted
    if is_same_code and may_draw_otherwise:
        return Evidence("equivalent", "only the random draws differ")
    return Evidence(
        "unknown",
        "from the same weights and seeds the losses differ, and the step draws random numbers, so "
        "a change in the model cannot be told from other draws. Compare full runs from several "
        "seeds",
    )


def _first_losses_agree(before: Computation, after: Computation, tolerance: float) -> bool:
    if not (before.first_step and after.first_step and after.first_step.losses):
        return False
    return math.isclose(before.first_step.losses[0], after.first_step.losses[0], rel_tol=tolerance)


def _figures(run: Run) -> Any:
    """Return each epoch's loss, and then how far the weights went."""
    return np.array([*run.losses, run.moved])


def _sizes(run: Run) -> Any:
    return np.maximum(np.abs(_figures(run)), 1e-12)


def _rounding_share(on_gpu: bool) -> float:
    return _GPU_ROUNDING if on_gpu else _CPU_ROUNDING


def _rounding(run: Run, on_gpu: bool) -> Any:
    """Return how far rounding may move each of a run's figures."""
    shares = [_rounding_share(on_gpu) * 4**epoch for epoch in range(len(run.losses))]
    return np.abs(_figures(run)) * [*shares, _MOVED_ROUNDING] + 1e-7


def _beyond_chance(before: Computation, runs: tuple[Run, ...]) -> Evidence | None:
    """Compare the means of the two versions' runs, each of which had other draws."""
    old, new = (np.array([_figures(run) for run in side]) for side in (before.runs, runs))
    freedom = max(len(old) + len(new) - 2, 1)
    deviation = np.sqrt(sum(side.var(axis=0) * len(side) for side in (old, new)) / freedom)
    # The epochs of a run have much the same noise, so their deviations are pooled.
    sizes = _sizes(before.runs[0])[:-1]
    pooled = sizes * np.sqrt(np.mean((deviation[:-1] / sizes) ** 2))
    noises = np.maximum(deviation, [*pooled, 0.0])
    rounding = _rounding(before.runs[0], before.on_gpu)
    for position, (was, now) in enumerate(zip(old.mean(axis=0), new.mean(axis=0), strict=True)):
        error = noises[position] * math.sqrt(1 / len(old) + 1 / len(new))
        gap = abs(now - was)
        if gap > rounding[position] and is_beyond_chance(gap, error, 2 * freedom):
            if position < len(pooled):
                steps, what = before.steps * (position + 1) // len(pooled), "the loss is"
            else:
                steps, what = before.steps, "the weights have moved by"
            why = f"after {steps} steps from the same weights {what} {now:.4g}, and not {was:.4g}"
            return Evidence("different", why)
    was_random, is_random = (not np.allclose(side, side[0], rtol=1e-6) for side in (old, new))
    if len(new) > 1 and was_random and not is_random and not before.on_gpu:
        return Evidence("different", "the step no longer draws random numbers")
    return None
