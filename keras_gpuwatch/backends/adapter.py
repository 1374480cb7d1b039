"""What the watcher asks of a framework. A new backend subclasses `Adapter` in its own folder."""

from collections.abc import Callable
from typing import Any

from keras_gpuwatch.backends.places import with_place
from keras_gpuwatch.backends.private import private
from keras_gpuwatch.console import pass_on_interruption
from keras_gpuwatch.measure.captures import Profiler
from keras_gpuwatch.measure.completion import Fence
from keras_gpuwatch.measure.per_model import weakly
from keras_gpuwatch.measure.step import Fetches, Shapes, dtype_name, leaves, samples_in, shapes_of
from keras_gpuwatch.record.origins import Origin
from keras_gpuwatch.record.report import Worker


def is_keras_own(code: Any) -> bool:
    """Whether a function or class is Keras's own."""
    module = getattr(getattr(code, "python_function", code), "__module__", None)
    return str(module).partition(".")[0] in ("keras", "tf_keras")


class Adapter:
    """The adapter for a framework we know nothing about. Each real one overrides what it can.

    It keeps neither the model nor a batch alive.
    """

    name: str | None = None
    fetches_before_hooks = False  # whether Keras fetches a batch before `on_train_batch_begin`
    fails_late = False  # whether a step's error shows only when one of its results is read
    launches_when_done = False  # whether the device starts only once the whole step is queued

    def __init__(self, model: Any, clock: Callable[[], float]) -> None:
        self.model = weakly(model)
        self.clock = clock
        self.dtypes: tuple[str, ...] | None = None  # of the first batch's tensors that have axes
        self.on_first_batch: Callable[[Any], None] = lambda batch: None
        # While it is set, it gets each training batch: from the loader if that is seen.
        self.on_batch: Callable[[Any], None] | None = None
        self.sees_loader = False
        # Called, with a weak reference, just before the framework frees a training iterator.
        self.on_iterator_freed: Callable[[Any], object] | None = None
        self.is_validating: Callable[[], bool] = lambda: False
        # What the open call has fetched. The listener clears the first two after each call.
        self.seen: tuple[Shapes, ...] = ()  # each batch's
        self.fetch_s = 0.0
        self.called = 0.0  # when its first fetch could begin
        # Parts of the fetches since the last `take`, as in `Fetches`.
        self.loading_s: float | None = None
        self.for_workers_s: float | None = None
        self.only_slices = False  # whether the training batches are slices of arrays
        self._latest = Fetches(0)
        # `steps_per_execution`, which is a variable in Keras 2.
        if (variable := private(model, "_steps_per_execution")) is not None:
            self.spe = int(variable.numpy())
        else:
            self.spe = int(getattr(model, "__dict__", {}).get("steps_per_execution", 1))

    def before_call(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the arguments with which to call the train, test or predict function.

        Only Keras's own function may be given stand-ins.
        """
        return args

    def take(self, calls: int, fetch_s: float, returned: float) -> tuple[Fetches, Fetches]:
        """Return what a run of quick calls fetched, and what the open call after them has.

        Args:
            calls: Those in the run. Each had a batch like the one before the run.
            fetch_s: Their fetching, as far as the host could time it.
            returned: When the open call did.
        """
        earlier, latest = self.fetched(calls, fetch_s, returned)
        if latest.batches:
            self._latest = latest
        if self.is_validating():
            return earlier, latest
        loading_s = 0.0 if self.only_slices else self.loading_s
        for_workers_s = self.for_workers_s
        self.loading_s = self.for_workers_s = None
        all_s = (earlier.fetch_s or 0.0) + (latest.fetch_s or 0.0)

        def with_parts(fetches: Fetches) -> Fetches:
            share = (fetches.fetch_s or 0.0) / all_s
            return fetches._replace(
                loading_s=loading_s and loading_s * share,
                for_workers_s=for_workers_s and for_workers_s * share,
            )

        if not all_s or (loading_s is None and for_workers_s is None):
            return earlier, latest
        if calls:
            earlier = with_parts(earlier)
        return earlier, with_parts(latest)

    def release(self) -> None:
        """Take back any stand-in that outlasts a call."""

    def fence(self) -> Fence | None:
        """Return a way to learn when the device finishes, if the host may run ahead of it."""
        return None

    def profiler(self) -> Profiler:
        raise NotImplementedError("this backend has no profiler that keras-gpuwatch can drive")

    def op_origins(self) -> Callable[[str, Origin], Origin]:
        """Return what adds to a captured op's origin, given its scope. For any thread."""
        return with_place

    def worker(self) -> Worker:
        return Worker()

    def replicas(self) -> int:
        return 1

    def is_eager(self) -> bool | None:
        """Whether a step of Keras's that is normally compiled runs op by op."""
        return None

    def has_auto_jit(self) -> bool | None:
        """Whether the framework compiles parts of any step with XLA, whatever Keras was told."""
        return None

    def eager_check(self) -> Callable[[], bool | None]:
        """Call before a hand-written step, and the result after it: whether that ran op by op."""
        return lambda: None

    def compiling_s(self) -> float:
        """The time that this process has spent tracing or compiling, as far as it is told."""
        return 0.0

    def see(self, batch: Any) -> None:
        """Note a batch of the open call. A fault here costs only its size, and never the fit."""
        shapes: Shapes = ()
        try:
            if self.dtypes is None:
                self.meet_batch(batch)
            shapes = self.shapes(batch)
            if self.on_batch is not None and not (self.sees_loader or self.is_validating()):
                self.on_batch(batch)
        except Exception as error:  # noqa: BLE001
            pass_on_interruption(error)
        self.seen += (shapes,)

    def shapes(self, batch: Any) -> Shapes:
        return shapes_of(batch)

    def meet_batch(self, batch: Any) -> None:
        """Learn what only the first batch needs to tell."""
        tensors = (leaf for leaf in leaves(batch) if len(getattr(leaf, "shape", None) or ()))
        self.dtypes = tuple(map(dtype_name, tensors))
        self.on_first_batch(batch)

    def fetched(self, calls: int, fetch_s: float, returned: float) -> tuple[Fetches, Fetches]:
        """As `take`, without the parts of a fetch."""
        usual = self._latest
        earlier, latest = Fetches(calls), Fetches(0)
        if calls and usual.fetch_s is not None:
            earlier = Fetches(calls, usual.samples and usual.samples * calls, usual.shapes, fetch_s)
        if self.seen:
            launched = returned if self.launches_when_done else self.called + self.fetch_s
            latest = self.open_call(self.seen)._replace(fetch_s=self.fetch_s, launched=launched)
        return earlier, latest

    def open_call(self, seen: tuple[Shapes, ...]) -> Fetches:
        """Return the count, the samples and the last shapes of the open call's batches."""
        sizes = [samples_in(shapes) for shapes in seen]
        samples = None if None in sizes else sum(filter(None, sizes))
        return Fetches(len(seen), samples, seen[-1])
