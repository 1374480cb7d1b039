"""The capture reader, on small captures with the shapes that other people's have."""

import json
from dataclasses import replace

import pytest
from pytest import approx

from keras_gpuwatch.commands.cli import main
from keras_gpuwatch.record.model import NO_LAYER, LayerTime, ModelParts
from keras_gpuwatch.record.report import Capture
from keras_gpuwatch.record.timing import StepMs
from keras_gpuwatch.store.capture import Reading, save_parts
from keras_gpuwatch.views import details, text, words
from tests.support.captures import Space, chrome
from tests.support.records import fit

STREAM, FETCH = "Stream #7(Compute)", "IteratorGetNextOp::DoCompute"


def rows(reading):
    return {row.name: row for row in reading.layer_times}


def printed(file, capsys):
    assert main(["capture", str(file)]) == 0
    return " ".join(capsys.readouterr().out.split())


def test_older_tensorflow_has_other_markers_and_lines_that_are_no_kernels():
    space = Space()
    host, gpu = space.host, space.gpu(0)
    for step, at in enumerate(range(0, 50, 10)):
        if step:  # Keras 2 starts the profiler inside the first marker
            host.add("python", "TraceContext", at, at + 10, graph_type="train", step_num=step)
        host.add("python", "train_function", at + 0.1, at + 9.9)
        host.add("tf_Compute", "IteratorGetNext:IteratorGetNext", at + 0.2, at + 0.3)
        host.add("tf_data_iterator_get_next", FETCH, at + 0.4, at + 0.8)
        gpu.add(STREAM, "gemm", at + 1, at + 3, annotation="net/wide/MatMul:MatMul#shape=(4)#")
        gpu.add(STREAM, "gemm", at + 8, at + 9, annotation="gradient_tape/net/head/MatMul:MatMul")
        for derived in ("Steps", "TensorFlow Ops", "TensorFlow Name Scope"):
            gpu.add(derived, "net", at + 1, at + 9)
    host.add("python", "TraceContext", 60, 61, graph_type="test", step_num=1)
    reading = Reading(space.save())
    assert (reading.steps, reading.step_ms) == (5, approx(10, rel=0.01))
    assert reading.gpu_busy_share == approx(0.3, rel=0.01)
    assert rows(reading)["wide"].forward_ms == approx(2)
    assert rows(reading)["head"].backward_ms == approx(1)
    assert reading.notes() == []


def test_a_fetch_that_shows_as_two_events_is_one_step():
    space = Space()
    for at in range(0, 40, 10):
        space.host.add("tf_Compute", "IteratorGetNext:IteratorGetNext", at, at + 0.1)
        space.host.add("tf_data_iterator_get_next", FETCH, at + 0.2, at + 1)
        space.host.add("tf_Compute", "net/wide/MatMul:MatMul", at + 1, at + 10)
    assert Reading(space.save()).steps == 4


def test_the_busiest_of_several_cards_is_read_and_its_own_steps_are_the_last_resort(capsys):
    space = Space()
    space.gpu(0)
    space.gpu(1).add("Stream #1(MemcpyH2D)", "MemcpyH2D", 0, 500)
    for index, at, ms in ((4, 100, 6), (6, 700, 8)):
        gpu = space.gpu(index)
        scope = f"replica_{index}/net/encoder/dense/MatMul:MatMul"
        gpu.add(STREAM, "gemm", at, at + ms, annotation=scope)
        gpu.add(STREAM, "cast", at + 9, at + 10, annotation="gradient_tape/Loss/Cast_1/cast:Cast")
        gpu.add(STREAM, "gemm", at + 8.5, at + 9, annotation=scope)
        gpu.add("Steps", "0", at, at + 10)
        space.host.add("tf_data_iterator_get_next", FETCH, at + 8, at + 8.5)
        space.host.add("tf_gpu_private", scope, at, at + 9)
    reading = Reading(file := space.save())
    assert [card.index for card in reading.cards] == [6, 4]
    assert (reading.steps, reading.step_ms, reading.gpu_busy_share) == approx((1, 10, 0.95))
    assert {name: row.total_ms for name, row in rows(reading).items()} == approx(
        {"encoder": 8.5, NO_LAYER: 1}
    )
    text = printed(file, capsys)
    assert "Kernels ran on 2 cards" in text and "the busiest, GPU 6" in text
    assert "may look busier than it was" in text


def test_without_steps_it_says_why_and_gives_each_card(capsys):
    space = Space()
    space.host.add("python", "PjitFunction(convolve)", 0, 100)
    for index in range(3):
        space.gpu(index).add("Stream #1(Kernel)", "im2col.kd", 10, 12 + index)
    text = printed(space.save(), capsys)
    assert "Steps unavailable" in text and "marks no steps" in text
    assert "Whole capture 100 ms" in text and "GPU 2 1 kernels, busy 4.00 ms" in text
    assert main(["capture", ".", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["gpus"]) == 3


def test_a_loader_between_ones_own_markers_is_not_taken_for_a_break():
    space = Space()
    gpu = space.gpu(0)
    for step, at in enumerate((0, 100, 200, 300, 5000, 5100)):
        space.host.add("python", "my step", at, at + 10, step_num=step)
        gpu.add(STREAM, "gemm", at, at + 10, tf_op="net/wide/MatMul:MatMul")
    reading = Reading(space.save())
    assert reading.gpu_busy_share == approx(50 / 410)
    assert sum(row.total_ms for row in reading.layer_times) == approx(10)
    assert reading.between_steps_ms == approx(360 / 5)


def launches_only(allocator):
    space = Space()
    space.gpu(0)
    for at in (0, 10):
        space.host.add("python", "train", at, at + 10)
        space.host.add("tf_Compute", "net/wide/MatMul:MatMul", at + 1, at + 2)
        space.host.add("tf_Compute", "MemoryAllocation", at, at, allocator_name=allocator)
    return space.save()


def torch_launches_only():
    marks = [("keras-gpuwatch: on a GPU", 0, 0), ("ProfilerStep#1", 0, 10), ("keras:net/a", 1, 2)]
    return chrome([("user_annotation", *mark, {}) for mark in marks])


@pytest.mark.parametrize("make", [lambda: launches_only("GPU_0_bfc"), torch_launches_only])
def test_when_cupti_gave_no_kernels_launches_do_not_pass_for_the_work(make, capsys):
    reading = Reading(file := make())
    assert (reading.step_ms, reading.layer_times, reading.host_ops()) == (approx(10), (), ())
    assert "CUPTI" in printed(file, capsys)
    report = replace(fit(), captures=(Capture(1, 2, "", **reading.figures()),))
    assert "CUPTI" in words.look_inside(replace(report, verdict="compute_bound"))


def test_an_idle_card_beside_a_model_on_the_cpu_is_no_fault():
    reading = Reading(launches_only("mklcpu"))
    assert (reading.figures()["note"], rows(reading)["wide"].total_ms) == (None, approx(1))


def compiled_convolutions():
    """One step as XLA runs it on a CPU, after two convolutions and a pooling."""
    space, top = Space(), "jit(train_step)"

    def op(name, opcode, scope="", shape=(), operands=(), inner=()):
        return name, opcode, scope and f"{top}/{scope}", shape, operands, inner

    fused = [op("a", "convolution", "jvp(large)/conv"), op("b", "reduce", "jvp(pool)/sum")]
    program = [
        op("kernel", "parameter", shape=(5, 5, 8, 64)),
        op("first", "convolution", "jvp(small)/conv", (32, 8)),
        op("both", "fusion", "jvp(pool)/sum", (32, 64), ("first", "kernel"), fused),
        op("gradient", "fusion", "", (8, 5, 5, 64), ("first",), [op("c", "convolution")]),
        op("update", "fusion", "adam/sub", (5, 5, 8, 64), ("gradient", "kernel")),
        op("loop", "while", "jvp(pool)/while", inner=[op("carried", "copy")]),
    ]
    space.program("jit_train_step", program)
    space.host.add("python", "train", 0, 0.1)
    space.host.add("python", "PjitFunction(train_step)", 0, 0.1)
    run = {"hlo_module": "jit_train_step", "run_id": 1}
    space.host.add("client", "first", 0, 0.1, hlo_op="first", **run)
    space.host.add("pool", "ThunkExecutor::Execute", 1, 20)
    times = {"both": (1, 8), "gradient": (8, 18), "update": (18, 19), "carried": (19, 20)}
    for name, (start, end) in times.items():
        space.host.add("pool", name, start, end, hlo_op=name, **run)
        space.host.add("pool", f"end: {name}", end - 0.001, end - 0.001)
    space.host.add("pool", "end: first", 20.001, 20.001)
    return space.save()


def test_compiled_work_goes_to_the_layer_that_does_it(capsys):
    found = rows(Reading(file := compiled_convolutions()))
    assert found["small"].total_ms == approx(1)  # though its end is marked after all the rest
    assert (found["large"].forward_ms, found["large"].backward_ms) == approx((7, 10))
    assert (found["large"].fused_ms, found["large"].fused_with) == (approx(7), ("pool",))
    assert found["pool"].total_ms == approx(1)
    assert "fused 7.00 ms of `large` with work of `pool`" in printed(file, capsys)


def looping(steps, on_gpu, lag=0):
    """Each step of 100 ms has a layer of 80 small ops, and one op that is frozen."""
    space = Space()
    gpu = space.gpu(0) if on_gpu else None
    for step in range(steps):
        at = 100 * step
        space.host.add("python", "train", at, at + 100)
        scopes = ["net/base/stem/Conv", *["net/base/rnn/while/mul"] * 80]
        for turn, scope in enumerate(scopes, at):
            space.host.add("tf_Compute", f"{scope}:Mul", turn, turn + 0.25)
            if gpu:
                space.host.add("tf_Compute", "mul", turn, turn + 0.1, correlation_id=turn + 1)
                stats = {"tf_op": f"{scope}:Mul", "correlation_id": turn + 1}
                gpu.add(STREAM, "mul", turn + lag, turn + lag + 0.25, **stats)
    file = space.save()
    save_parts(file.parent, ModelParts("net", {"base": "Functional"}, frozen=("base/stem",)))
    return file


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_layer_has_its_ops_the_gaps_between_them_and_its_frozen_part(on_gpu):
    base = rows(Reading(looping(3, on_gpu)))["base"]
    assert (base.ops, base.repeats) == (81, 80)
    assert (base.total_ms, base.frozen_ms) == approx((80.25, 0.25))


@pytest.mark.parametrize(("on_gpu", "lag"), [(False, 0), (True, 0), (True, 250)])
@pytest.mark.parametrize("mib", [0.001, 0.05])
def test_of_a_large_capture_only_whole_steps_are_read(on_gpu, lag, mib):
    reading = Reading(looping(30, on_gpu, lag), mib)
    assert 2 <= reading.steps < 15
    assert (rows(reading)["base"].ops, reading.step_ms) == (81, approx(100))
    assert "only its first steps" in " ".join(reading.notes())


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_large_torch_capture_is_read_in_pieces_and_counts_outermost_ops(on_gpu):
    events, kernels = [], []
    for at in range(0, 1200, 100):
        events.append(("user_annotation", "ProfilerStep#1", at, at + 100, {}))
        events.append(("user_annotation", "keras:net/rnn", at, at + 90, {}))
        for turn in range(300):
            start, link = at + turn / 4, {"correlation": at * 10 + turn, "device": 1}
            events.append(("cpu_op", "aten::matmul", start, start + 0.2, {"padding": " " * 500}))
            events.append(("cpu_op", "aten::mm", start, start + 0.1, {}))
            if on_gpu and turn % 2:
                events.append(("cuda_runtime", "cudaLaunchKernel", start, start + 0.1, link))
                kernels.append(("kernel", "gemm", start + 1, start + 1.2, link))
    file = chrome(events + kernels)
    whole, first = Reading(file), Reading(file, 0.1)
    assert (whole.steps, 2 <= first.steps < 6) == (12, True)
    assert rows(whole)["rnn"].ops == rows(first)["rnn"].ops == (150 if on_gpu else 300)
    assert first.step_ms == approx(100)


def test_rows_add_up_to_the_fits_step_though_the_profiler_slowed_the_captures():
    captured = (
        LayerTime(NO_LAYER, "other", 1.5),
        LayerTime("a", "Dense", 0.25, 0.25, frozen_ms=0.1),
    )
    report = replace(fit(), layer_times=captured, step_ms=StepMs(0.6, 0.1, 0.5, 0.0))
    shown = [(row.total_ms, share) for row, share in words.layer_shares(report)]
    assert shown == [approx((0.375, 0.75)), approx((0.125, 0.25))]
    assert "20% of it in frozen layers" in text.render(details.layers(report))
