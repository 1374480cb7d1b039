"""Gets some of a fit's batches to those who read their values. It fetches none itself."""

from typing import Any

from keras_gpuwatch.backends.adapter import Adapter
from keras_gpuwatch.backends.keras.layers import sequences
from keras_gpuwatch.backends.overrides import Overrides
from keras_gpuwatch.console import ignoring
from keras_gpuwatch.measure.padding import PaddingReader
from keras_gpuwatch.watch.recorder import Recorder


class BatchValues:
    """Feeds the fingerprints and the padding reader.

    `tick` and `close` are the supervisor's, and the rest is the training thread's.
    """

    def __init__(self, adapter: Adapter, recorder: Recorder) -> None:
        self._adapter = adapter
        self._recorder = recorder
        self._reader: PaddingReader | None = None
        self._arrays: Any = None
        self._overrides = Overrides()
        self._is_waiting = False  # for a batch for the padding reader

    def note_data(self, data: Any) -> None:
        """Keep the fit's data for the padding reader, if it is arrays in memory."""
        self._arrays = data if self._recorder.loader.in_memory else None

    def begin_epoch(self) -> None:
        """Have this epoch's batches fingerprinted, if that can tell anything.

        Arrays, and a pipeline that only passes them on, give the same samples each time.
        """
        loader, recorder = self._recorder.loader, self._recorder
        is_plain = loader.kind == "arrays" or loader.only_passes_on
        if recorder.header.kind == "fit" and not is_plain:
            is_wanted = recorder.fingerprints.begin_epoch()
            self._adapter.on_batch = self._take_prints if is_wanted else None

    def note_model(self, model: Any) -> None:
        """Start reading padding, if the model works along sequences."""
        if taken := sequences(model):
            self._reader = PaddingReader(taken)
        else:
            self._arrays = None

    def tick(self, steps: int) -> None:
        """Read the batches that were offered, and ask for another if one is due."""
        reader, recorder = self._reader, self._recorder
        if reader is None or not recorder.batch_size:
            return
        arrays, self._arrays = self._arrays, None
        with ignoring(Exception):  # some tensors cannot be read here, as when they span hosts
            if arrays is not None:
                reader.offer_arrays(arrays, recorder.batch_size)
            reader.read()
        recorder.padding = reader.padding()
        if not (recorder.loader.in_memory or self._is_waiting) and reader.wants(steps):
            self._is_waiting = True
            self._overrides.wrap(self._adapter, "see", self._see)  # so other steps pay nothing

    def close(self) -> None:
        self._reader = self._arrays = self._adapter.on_batch = None
        with ignoring(LookupError):  # the training thread came first
            self._overrides.remove()

    def _take_prints(self, batch: Any) -> None:
        wants_more = False
        with ignoring(Exception):  # NumPy has no type for some tensors
            wants_more = self._recorder.fingerprints.add(batch)
        if not wants_more:
            self._adapter.on_batch = None

    def _see(self, see: Any, batch: Any) -> None:
        """Stand in for `Adapter.see` until one training batch has been offered to the reader."""
        see(batch)
        if (reader := self._reader) and not self._adapter.is_validating():
            with ignoring(Exception):
                self._overrides.remove()
                reader.offer(batch)
            self._is_waiting = False
