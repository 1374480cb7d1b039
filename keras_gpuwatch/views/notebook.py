"""A fit in a notebook: HTML that needs no widget, server or network, with a twin in plain text."""

from collections.abc import Sequence
from dataclasses import replace

from keras_gpuwatch.record.report import Report
from keras_gpuwatch.views import details, html, page, summary, terminal, text
from keras_gpuwatch.views.blocks import Block, Fold, Heading, Row, Section
from keras_gpuwatch.views.conclusions import conclude

Bundle = dict[str, str]  # by MIME type, as IPython's `display` takes it with `raw=True`

NOTHING: Bundle = {"text/html": "", "text/plain": ""}


def bundle(blocks: Sequence[Block], twin: str | None = None) -> Bundle:
    """Return the blocks as a small panel. `twin` replaces their own text."""
    panel = html.with_styles(html.render(blocks, look="panel"))
    return {"text/html": panel, "text/plain": twin or text.render(blocks)}


def report_html(report: Report) -> str:
    """Return the whole view of a fit, with its charts."""
    return html.with_styles(page.view_html(report))


def waiting_panel(header: Report) -> Bundle:
    """Return the panel of a fit that has only begun."""
    return bundle(
        [Heading(summary.call_name(header), "Watching. The first steps are yet to come.")]
    )


def live_panel(report: Report) -> Bundle:
    """Return the panel of a running fit. Of its findings, only a critical one cannot wait."""
    found = conclude(report)
    report = found.report
    heading = replace(summary.heading(found), last_step=None)
    is_early = found.state.phase == "Running" and not terminal.is_settled(report)
    if is_early:
        heading = replace(heading, answer="Measuring the first steps.", mood="info")
    blocks: list[Block] = [
        heading,
        summary.step_bar(report),
        summary.gpu_row(report),
        summary.forecast_row(report),
    ]
    if found.start is not None and found.start.severity == "critical" and not is_early:
        (card,) = summary.cards(found, [found.start])
        # Each update would close the fold of its evidence again.
        blocks.append(replace(card, blocks=[Row("Fix", found.start.fix)]))
    return bundle(blocks)


def final_panel(report: Report, is_brief: bool = False) -> Bundle:
    """Return the summary of a fit that has ended. A brief one folds all but the verdict away.

    It has no charts, which would take longer to draw than a short fit, and swell the saved file.
    """
    found = conclude(report)
    report = found.report
    heading = replace(summary.heading(found), last_step=None)
    first, rest = page.advice(found)
    folded = [
        *rest,
        *details.whole_fit(report),
        *details.places(report),
        *details.layers(report),
        Section("GPU", details.cards(report)),
        details.setup(report),
        summary.more(report),
    ]
    if is_brief:
        return bundle([heading, Fold("More", [*first, *folded], "more")])
    title = "More: every finding and reading"
    return bundle([heading, *first, Fold(title, folded, "more")], terminal.summary(report))
