"""Changes to the stages of a tf.data pipeline, for training's data and for validation's."""

from keras_gpuwatch.diagnosis import thresholds
from keras_gpuwatch.diagnosis.changes.advice import Advice, Refused, append_to_data
from keras_gpuwatch.diagnosis.facts import at
from keras_gpuwatch.diagnosis.input_stats import InputStats
from keras_gpuwatch.record.changes import Move, NoAutotune, ParallelMap, Prefetch
from keras_gpuwatch.record.inputs import Stage

BATCHING = ("Batch", "PaddedBatch")
ONE_FOR_ONE = ("Map", "Prefetch", "Cache", "AssertCardinality")

_CALLS = {"Generator": "from_generator", "FlatMap": "flat_map", "PaddedBatch": "padded_batch"}
_OPTIONS = "options = tf.data.Options(); options.{}"


def stage_name(stage: Stage) -> str:
    """Name a stage as the user wrote it, as in "`map(decode)` (train.py:12)"."""
    call = _CALLS.get(stage.kind, stage.kind.lower())
    if stage.helper and stage.kind not in ("Map", "Interleave"):
        return f"`{stage.helper}`{at(stage.place)}"
    if stage.helper:
        return f"the `{call}` inside `{stage.helper}`{at(stage.place)}"
    arguments = [stage.function, stage.name and f"name={stage.name!r}"]
    if inside := ", ".join(filter(None, arguments)):
        call += f"({inside})"
    return f"`{call}`{at(stage.place)}"


def costly_stage(stats: InputStats) -> Stage | None:
    """Return the stage that a capture showed to be slow, or the only one that can be."""
    slow = stats.report.inputs.slow_stage
    if slow is not None and stats.data == "training":
        return slow.stage
    stages = stats.loader.stages
    heavy = [stage for stage in stages if stage.calls_python or stage.decodes]
    candidates = heavy or [stage for stage in stages if stage.kind in ("Map", "Interleave")]
    return candidates[0] if len(candidates) == 1 else None


def stage_to_change(stats: InputStats) -> Stage:
    require_pipeline(stats)
    if (stage := costly_stage(stats)) is None:
        raise Refused("no one stage of the pipeline was seen to be slow")
    return stage


def commutes(stats: InputStats, costly: Stage, later: Stage) -> int | None:
    """Return how many of `costly`'s elements make one of `later`'s, if the two can swap."""
    between = stats.loader.stages[stats.position(costly) : stats.position(later)]
    factor = 1
    for stage in between:
        if stage.kind in BATCHING and stage.size:
            factor *= stage.size
        elif stage.kind not in ONE_FOR_ONE or stage.helper:
            return None
    return factor if between else None


def batch_before_map(stats: InputStats) -> Advice:
    """Propose mapping whole batches, since a call for each cheap item costs most."""
    stage = stage_to_change(stats)
    batch = next((other for other in stats.stages_after(stage) if other.kind == "Batch"), None)
    if stage.kind != "Map" or stage.helper or not batch or commutes(stats, stage, batch) != 1:
        raise Refused(f"no `batch` can move before {stage_name(stage)}")
    if stage.decodes:
        raise Refused(f"{stage_name(stage)} reads or decodes one item at a time")
    text = f"Move `.batch({batch.size})` before {stage_name(stage)}, to map a whole batch at once."
    is_parser = any(op.startswith("Parse") for op in stage.ops)
    if is_parser:
        text += " Use `tf.io.parse_example` there, in place of `parse_single_example`."
    else:
        text += " Its function must work with a leading batch axis."
    if stage.is_random:
        text += " Draw a random value per item there, or a batch's items all get the same."
    settings = {"remedy": "whole_batches"}
    if is_parser or stage.is_random:
        return Advice(text, None, settings)
    move = Move(stats.data, stats.position(batch), stats.position(stage))
    return Advice(text, "batch_before_map", settings, (move,))


def items_are_cheap(stats: InputStats, stage: Stage) -> bool:
    size = (
        next((other.size for other in stats.stages_after(stage) if other.kind == "Batch"), None)
        or 1
    )
    item_ms = stats.batch_ms * max(stats.loader_cores or 1.0, 1.0) / size
    is_cheap = size >= thresholds.MANY_ITEMS and item_ms < thresholds.CHEAP_ITEM_MS
    return is_cheap and not stats.loader_sleeps


def useful_calls(stats: InputStats, stage: Stage) -> int | None:
    """Return how many parallel calls would keep up, or None if more are unlikely to help."""
    has = stats.cores if stage.parallel_calls == -1 else stage.parallel_calls or 1
    calls = stats.workers_for(stats.batch_ms * has)
    is_full = stats.is_saturated or (has >= stats.cores and not stats.loader_sleeps)
    return None if calls <= has or is_full or stats.is_gil_bound else calls


def parallel_map(stats: InputStats) -> Advice:
    """Propose parallel calls for the slow stage, and the threads and `prefetch` they need."""
    stage = stage_to_change(stats)
    if stage.kind not in ("Map", "Interleave"):
        raise Refused(f"{stage_name(stage)} cannot run in parallel")
    if stage.helper:
        raise Refused(f"{stage_name(stage)} is not yours to change")
    calls = useful_calls(stats, stage) or -1
    if calls < 0 and stage.parallel_calls is not None:
        raise Refused(f"{stage_name(stage)} runs in parallel already")
    # tf.data has one thread per core, which a stage that sleeps can outgrow.
    threads = calls + 1 if stats.load and stats.loader_sleeps and calls >= stats.cores else None
    value = "tf.data.AUTOTUNE" if calls < 0 else calls
    parts = [f"Pass `num_parallel_calls={value}` to {stage_name(stage)}."]
    if threads:
        first = _OPTIONS.format(f"threading.private_threadpool_size = {threads}")
        parts += ["It needs more threads.", append_to_data(stats, ".with_options(options)", first)]
    if stage.kind == "Interleave":
        parts.append("No more than `cycle_length` run at once, and raising that changes the order.")
    if stage.calls_python:
        parts.append("Its Python must be safe to run on several threads.")
    settings = {
        "remedy": "threads" if threads else "parallel",
        "num_parallel_calls": calls,
        "private_threadpool_size": threads,
    }
    change = ParallelMap(stats.data, stats.position(stage), calls, threads)
    if stats.loader.overlapped:
        return Advice(" ".join(parts), "parallel_map", settings, (change,))
    last = prefetch(stats)
    return Advice(" ".join([*parts, last.text]), "parallel_map", settings, (change, *last.changes))


def prefetch(stats: InputStats) -> Advice:
    require_pipeline(stats)
    if stats.loader.stages and stats.loader.stages[-1].kind == "Prefetch":
        raise Refused("the pipeline ends with a `prefetch` already")
    text = append_to_data(stats, ".prefetch(tf.data.AUTOTUNE)")
    return Advice(text, "prefetch", changes=(Prefetch(stats.data),))


def no_autotune(stats: InputStats) -> Advice:
    require_pipeline(stats)
    if stats.loader.untuned:
        raise Refused("the pipeline's autotuner is off already")
    first = _OPTIONS.format("autotune.enabled = False")
    text = append_to_data(stats, ".prefetch(2).with_options(options)", first)
    return Advice(text, "no_autotune", changes=(NoAutotune(stats.data),))


def move_earlier(stats: InputStats, later: Stage) -> Advice:
    """Propose moving a stage that drops or holds back items before the costly one."""
    stage, call = stage_to_change(stats), later.kind.lower()
    factor = commutes(stats, stage, later)
    if not factor or (factor > 1 and later.kind != "Skip"):
        raise Refused(f"`{call}` cannot simply move before {stage_name(stage)}")
    count = (later.size or 0) * factor if later.kind == "Skip" else None
    text = f"Move `{call}` before {stage_name(stage)}"
    if count:
        text += f", as `.skip({count})`"
    elif later.kind == "Filter":
        text += ", if its test can go by what that stage is given, such as a label"
    change = Move(stats.data, stats.position(later), stats.position(stage), count)
    return Advice(f"{text}.", "move_stage", {"remedy": "reorder"}, (change,))


def move_stage(stats: InputStats) -> Advice:
    """Propose moving the first stage after the costly one that can move."""
    later = stats.stages_after(stage_to_change(stats))
    for kinds in (("Skip", "Shard", "Filter"), ("Shuffle",)):
        if found := next((stage for stage in later if stage.kind in kinds), None):
            return move_earlier(stats, found)
    raise Refused("no `skip`, `shard`, `filter` or `shuffle` follows the slow stage")


def do_beforehand(stats: InputStats, stage: Stage) -> Advice:
    """Say what is left to do where no stage can be changed or added."""
    before, comes_out = stats.stages_up_to(stage), stats.comes_out(stage)
    if comes_out == "fresh" and not stage.decodes:
        text = "Its samples differ from epoch to epoch, so they cannot be kept. Do less work in it."
        if stage.calls_python:
            text += " TensorFlow's own ops can run on all cores, where Python takes turns."
        if any(op.startswith("ImageProjectiveTransform") for op in stage.ops):
            text += (
                " Each rotation, zoom or shift there resamples the whole image, and one combined "
                "transform does that once."
            )
        return Advice(text, None, {"remedy": "cheaper"})
    text = (
        "Do its work once, before training. Call `.save(path)` on the dataset after that stage, "
        "and train from `tf.data.Dataset.load(path)`. Save again when the data or the code changes."
    )
    if comes_out == "fresh":
        text = (
            "That stage both decodes and draws random numbers. Split it in two, and put `.cache()` "
            "after the part that decodes, if that fits in memory."
        )
    elif comes_out is None:
        text += " Whatever is random must come after the loading, or it is frozen."
    if any(other.kind == "Shuffle" for other in before):
        text += " Then `shuffle` again after that, or every epoch has the same order."
    return Advice(text, None, {"remedy": "precompute"})


def require_pipeline(stats: InputStats) -> None:
    if stats.loader.kind != "tf.data":
        raise Refused("the data is no tf.data pipeline")
