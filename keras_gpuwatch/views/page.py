"""A fit as a page: the view that the tab and the shared file both show."""

from collections.abc import Sequence

from keras_gpuwatch.record.account import Account
from keras_gpuwatch.record.report import Report
from keras_gpuwatch.views import account as script
from keras_gpuwatch.views import details, html, summary, trials, words
from keras_gpuwatch.views.blocks import Block, Fold, Heading, Row, Section
from keras_gpuwatch.views.conclusions import Conclusions, conclude
from keras_gpuwatch.views.markup import Html, tag
from keras_gpuwatch.views.state import State


def page_html(
    report: Report, name: str, state: State | None = None, account: Account | None = None
) -> str:
    """Return the fit as a file to share. `name` says which run and fit this is."""
    view = view_html(report, state, name=name, account=account)
    return document(f"{name}, {words.started(report)}", view)


def document(title: str, body: Html) -> str:
    """Return a whole page that needs no other file and runs no script."""
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    page = (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark"><link rel="icon" href="data:,">'
        f"{tag('title', f'GPUWatch: {title}')}"
        f"</head><body>{html.with_styles(body)}</body></html>\n"
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()  # safe to write in any encoding


def view_html(
    report: Report,
    state: State | None = None,
    locate: details.Locate = details.stored_path,
    name: str = "",
    account: Account | None = None,
) -> Html:
    """Return the view without its styles.

    Args:
        state: That of the fit, where its files tell more than the report.
        locate: Says where to open a capture.
        name: Which run and fit this is.
        account: That of the script which ran it.
    """
    found = conclude(report, state)
    first, rest = advice(found)
    blocks = [summary.heading(found, name), *first, *rest]
    if account is not None:
        blocks.append(script.section(account, script.keys(found.report.findings)))
    return html.render([*blocks, *details.sections(found, locate)])


def advice(found: Conclusions) -> tuple[Sequence[Block], Sequence[Block]]:
    """Return the blocks that follow the verdict on the first screen, and those after them."""
    report = found.report
    cards, cost = summary.cards(found), summary.cost(report)
    readings = Section("Readings", summary.readings(found))
    if report.trials:
        measured = Section("Measured by keras-gpuwatch try", trials.measurements(report))
        return [trials.plan(report)], [*_beside_plan(found), measured, *cost, readings]
    start = [card for card in cards if card.flag]
    others = [card for card in cards if not card.flag]
    return [*cost, *start, summary.next_step(found)], [*others, readings]


def _beside_plan(found: Conclusions) -> Sequence[Block]:
    """Return the findings after `try`. The gains of those that a plan answers are folded away."""
    report = found.report
    if report.trials is None or report.trials.best is None:
        return summary.cards(found)
    unsolved = trials.unsolved(found)
    blocks: list[Block] = [*summary.cards(found, unsolved)]
    if others := [finding for finding in report.findings if finding not in unsolved]:
        title = "The findings of the short fit that was measured"
        blocks.append(Fold(title, summary.cards(found, others), "findings"))
    return blocks


def message_html(title: str, *paragraphs: str) -> Html:
    """Return what stands in place of a report. Backticks in `paragraphs` mark code."""
    rows = [Row("", paragraph) for paragraph in paragraphs]
    return html.render([Heading("", title), *rows], look="message")
