"""The panel under a fit's cell. It follows the fit, and ends as its summary."""

import uuid
from collections.abc import Callable
from typing import Any

from keras_gpuwatch.backends.overrides import Overrides
from keras_gpuwatch.notebook.extension import register_magics
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.views import notebook


class Panel:
    """One output of the cell, which is replaced in place.

    A new output in the middle of Keras's progress bar would cut that in two. So the panel is added
    only where a line begins: before the fit, and before an epoch if a callback has cleared it away.
    An update adds no output, and may come from any thread at any time.

    Args:
        shell: IPython's.
        header: What is known of the fit before its first step.
        is_brief: Whether to end with the verdict alone, as for a later fit of a loop.
    """

    def __init__(self, shell: Any, header: Report, is_brief: bool) -> None:
        self._publisher = shell.display_pub
        self._is_brief = is_brief
        self._content = notebook.waiting_panel(header)
        self._id = uuid.uuid4().hex
        self._was_cleared = False
        self._overrides = Overrides()
        self._publish(self._content, is_update=False)
        self._overrides.wrap(self._publisher, "clear_output", self._clear_output)
        register_magics(shell)

    def update(self, report: Report) -> None:
        """Show the running fit."""
        self._show(notebook.live_panel(report))

    def restore(self) -> None:
        """Add the panel again if it was cleared away. Call this only where a line begins."""
        if not self._was_cleared:
            return
        self._was_cleared = False
        # What was cleared may have been a widget's own output, which leaves the old panel there.
        self._publish(notebook.NOTHING, is_update=True)
        self._id = uuid.uuid4().hex
        self._publish(self._content, is_update=False)

    def close(self, final: Report | None) -> None:
        """Show the summary for good, or nothing where the fit is too small to mention."""
        self._overrides.remove()
        if final is None:
            self._show(notebook.NOTHING)
            return
        self._show(notebook.final_panel(final, self._is_brief))
        self.restore()

    def _show(self, content: notebook.Bundle) -> None:
        self._content = content
        self._publish(content, is_update=True)

    def _publish(self, content: notebook.Bundle, is_update: bool) -> None:
        self._publisher.publish(content, transient={"display_id": self._id}, update=is_update)

    def _clear_output(self, clear: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        clear(*args, **kwargs)
        self._was_cleared = True
