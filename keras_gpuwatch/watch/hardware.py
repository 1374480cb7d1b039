"""The hardware side of one watched fit: placement, GPU readings and host readings."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from keras_gpuwatch.backends import devices as backends
from keras_gpuwatch.backends.keras import layers
from keras_gpuwatch.backends.registry import devices_for
from keras_gpuwatch.console import Console
from keras_gpuwatch.measure.per_model import weakly
from keras_gpuwatch.record.devices import Devices, ModelTraits, Placement
from keras_gpuwatch.record.report import CallKind
from keras_gpuwatch.system.background import Background
from keras_gpuwatch.system.host import HostReader
from keras_gpuwatch.system.monitor_options import MonitorOptions
from keras_gpuwatch.system.sampler import Sampler, Tally
from keras_gpuwatch.system.survey import Survey

HUNG_AFTER_S = 5.0
_STOP_WAIT_S = 0.4
_DOING = {"fit": "Training", "evaluate": "Evaluating", "predict": "Predicting"}
_HUNG = "NVML is not answering"

_stuck: list[Background] = []  # GPU threads that outlived their fit


class HardwareWatch:
    """Finds where the model is, and runs the threads that sample the GPUs and the host.

    No method raises, waits for a device, or calls NVML on the caller's thread.

    Args:
        model: A Keras model, a `torch.nn.Module`, a `tf.Module`, or None.
        backend: "tensorflow", "jax" or "torch". With any other, placement is unknown.
        monitor: How to sample the GPUs and the host, or None not to.
        placement: Whether to say and log where the model is.
        on_scalars: Takes values by scalar tag, on any thread, until `stop` returns.
        says_once: Whether to leave out a line on the device that this process has said before.
    """

    def __init__(
        self,
        model: Any,
        backend: str | None,
        *,
        monitor: MonitorOptions | None,
        placement: bool,
        on_scalars: Callable[[dict[str, float]], None],
        console: Console,
        kind: CallKind = "fit",
        says_once: bool = False,
    ) -> None:
        self._model = weakly(model)
        self._kind = kind
        self._say = console.say_once if says_once else console.say
        self._batch_devices: tuple[str, ...] = ()
        self._backend = backend
        self._monitor = monitor
        self._shows_placement = placement
        self._on_scalars: Callable[[dict[str, float]], None] | None = on_scalars
        self._console = console
        self._view: backends.DeviceView | None = None
        self._placement: Placement | None = None
        self._traits: ModelTraits | None = None
        self._cpu_scope: str | None = None
        self._stepped = False
        self._hung = False
        self._unsaid = iter([True])  # whichever thread takes this says the line
        self._survey = Survey(console, monitor.devices if monitor else None, monitor is not None)
        self._host = Tally()
        self._gpu_sampler: Sampler | None = None
        self._samplers: list[Sampler] = []

    def start(self) -> None:
        with self._console.guard("device placement"):
            self._view = devices_for(self._backend)
            self._look()
        with self._console.guard("GPU monitoring"):
            self._start_gpu_thread()
        with self._console.guard("host monitoring"):
            if self._monitor is not None:
                self._start_host_thread(self._monitor.interval_s)

    def note_batch(self, batch: Any) -> None:
        with self._console.guard("device placement"):
            if self._view is not None:
                self._batch_devices = backends.batch_devices(self._view, batch)

    def after_first_step(self) -> None:
        """Look again, now that the model is built, and count later samples as steady."""
        with self._console.guard("device placement"):
            self._look(stepped=True)
        with self._console.guard("the look at layers"):
            self._traits = layers.traits(self._model(), self._backend)
        self._stepped = True
        for sampler in self._samplers:
            sampler.settle()

    def stop(self) -> None:
        samplers, self._samplers = self._samplers, []
        if not samplers:
            return
        with self._console.guard("GPU monitoring"):
            for sampler in samplers:
                sampler.stop()
            deadline = time.monotonic() + _STOP_WAIT_S
            for sampler in reversed(samplers):
                if not sampler.join(deadline) and sampler is self._gpu_sampler:
                    _stuck.append(sampler.thread)
                    self._report_hang()
            self._say_where()
        self._on_scalars = None

    def snapshot(self) -> Devices:
        """Return what is known so far. For any thread."""
        survey = self._survey
        placement = self._placement
        framework = survey.framework
        if framework is not None and self._cpu_scope:
            framework = dataclasses.replace(framework, kept_on_cpu_by=self._cpu_scope)
        return Devices(
            summary=self._summary(placement) if placement else None,
            placement=placement,
            gpus=survey.gpus.gpus(),
            nvml_problem=_HUNG if self._hung else survey.gpus.problem,
            host=self._host.stats(),
            model=self._traits,
            machine=survey.machine,
            framework=framework,
        )

    def _look(self, stepped: bool = False) -> None:
        """Find where the model is, and log and say that if it is news."""
        if self._view is None:
            return
        earlier = self._placement
        found = backends.look(self._view, self._model(), stepped)
        if earlier is not None and (found is None or not found.layers):
            found = earlier
        if found is None:
            return
        self._cpu_scope = self._view.cpu_scope()
        self._placement = dataclasses.replace(found, batch_devices=self._batch_devices)
        share = found.weights_on_gpu_pct
        is_news = earlier is None or earlier.weights_on_gpu_pct != share
        if self._shows_placement and share is not None and is_news:
            self._log({"placement/weights_on_gpu_pct": share})
        # Otherwise the GPU thread will, once it has the card's name.
        if self._hung or self._survey.knows(found):
            self._say_where()

    def _start_gpu_thread(self) -> None:
        _stuck[:] = [thread for thread in _stuck if thread.is_alive()]
        if _stuck:
            self._report_hang()
        elif self._monitor is not None or self._shows_placement:
            interval_s = self._monitor.interval_s if self._monitor else None
            self._gpu_sampler = Sampler(
                "GPU monitoring",
                self._sample_gpus,
                interval_s,
                self._console,
                self._survey.gpus.close,
            )
            self._run(self._gpu_sampler)

    def _start_host_thread(self, interval_s: float) -> None:
        # A thread of its own, so that it goes on, and can tell, when NVML hangs.
        reader = HostReader()

        def sample(steady: bool) -> None:
            values = reader.read()
            self._host.add(values, steady)
            self._log({f"host/{name}": value for name, value in values.items()})
            if self._gpu_sampler is not None and self._gpu_sampler.busy_s() > HUNG_AFTER_S:
                self._report_hang()

        self._run(Sampler("host monitoring", sample, interval_s, self._console, early_samples=0))

    def _run(self, sampler: Sampler) -> None:
        self._samplers.append(sampler)
        sampler.thread.start()

    def _sample_gpus(self, steady: bool) -> None:
        final = self._stepped or self._view is None
        placement = self._placement
        self._survey.update(self._view, placement, final)
        if placement is not None:
            self._say_where()
        if self._monitor is None:
            return
        if problem := self._survey.gpus.problem:
            self._console.say_once(f"No GPU readings: {problem}. Everything else is measured.")
        self._log(self._survey.gpus.sample(steady))
        if self._samplers:
            self._hung = False

    def _say_where(self) -> None:
        placement = self._placement
        if self._shows_placement and placement and next(self._unsaid, False):
            self._say(self._summary(placement))

    def _summary(self, placement: Placement) -> str:
        return f"{_DOING[self._kind]} {self._survey.summary(placement)}"

    def _report_hang(self) -> None:
        self._hung = True
        self._console.warn("NVML", f"{_HUNG}, so GPU readings have stopped. Training goes on.")
        self._say_where()

    def _log(self, scalars: dict[str, float]) -> None:
        on_scalars = self._on_scalars
        if scalars and on_scalars is not None:
            on_scalars(scalars)
