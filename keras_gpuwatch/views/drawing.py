"""Draws a report that may hold figures which no fit could have."""

import contextlib
from collections.abc import Iterator

from keras_gpuwatch.console import logger
from keras_gpuwatch.record.codec import ReportError
from keras_gpuwatch.record.report import Report


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """Turn the errors that such figures cause into `ReportError`."""
    try:
        yield
    except ReportError:
        raise
    except (ArithmeticError, ValueError) as error:
        logger.debug("cannot draw a report", exc_info=error)
        raise ReportError("the report holds figures that no fit could have") from None


def as_text(report: Report) -> str:
    from keras_gpuwatch.views.terminal import summary

    with drawing():
        return summary(report)


def as_notebook_html(report: Report) -> str:
    from keras_gpuwatch.views.notebook import report_html

    with drawing():
        return report_html(report)
