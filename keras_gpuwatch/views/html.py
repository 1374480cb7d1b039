"""Draws blocks as HTML, for the tab, the shared file and a notebook. It needs no script."""

import base64
import functools
from collections.abc import Callable, Iterable
from importlib import resources
from typing import Any

from keras_gpuwatch.views import patches
from keras_gpuwatch.views.blocks import (
    Bar,
    Bars,
    Block,
    Card,
    Chart,
    Fold,
    Heading,
    Line,
    Part,
    Patch,
    Row,
    Section,
    Table,
)
from keras_gpuwatch.views.markup import Html, join, prose, tag, verbatim

_PATCH_FILE = "gpuwatch.patch"
_LEAST_NAMED_SHARE = 0.2  # a smaller part of a bar has no room for its name


def render(blocks: Iterable[Block], look: str = "page") -> Html:
    """Return the blocks without their styles. `look` is a class of the style sheet."""
    # The last two classes stop a notebook from reading `$` in a name as mathematics.
    return tag(f"div.gpuwatch.{look}.tex2jax_ignore.mathjax_ignore", _all(blocks))


def with_styles(body: Html) -> str:
    """Return `body` with styles that reach only it. Text takes its colour from the host."""
    return f"<style>{static_text('view.css')}</style>{body}"


@functools.cache
def static_text(name: str) -> str:
    """Return a file of the folder `static`."""
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


def _all(blocks: Iterable[Block]) -> Html:
    return join(*map(_block, blocks))


def _block(block: Block) -> Html | None:
    return _DRAW[type(block)](block)


def _section(section: Section) -> Html:
    title = tag("h2.jp-toc-ignore", section.title)
    return tag("section", title, _all(section.blocks), **_key(section))


def _fold(fold: Fold) -> Html:
    return tag("details", tag("summary", fold.title), _all(fold.blocks), **_key(fold))


def _key(block: Section | Fold) -> dict[str, str]:
    """Return the attribute by which the tab updates a block in place."""
    return {"data-key": block.key or block.title}


def _heading(heading: Heading) -> Html:
    facts = [heading.device, heading.title, *heading.facts]
    if heading.last_step:
        facts.append(f"last step at {heading.last_step}")
    return tag(
        f"header.{heading.mood}",
        # An `h1` would enter a notebook's table of contents, and be huge in an untrusted one.
        tag("p.answer", tag("b", prose(heading.answer)), role="heading", **{"aria-level": "1"}),
        tag(
            "p",
            join(tag("span.status", heading.state), " ") if heading.state else None,
            tag("span.note", " · ".join(filter(None, facts))),
        ),
    )


def _row(row: Row) -> Html | None:
    if not row.text:
        return None
    text = prose(row.text)
    if row.link:
        text = tag("a", text, href=row.link, target="_blank")
    label = None
    if row.label:
        label = tag("b", None if row.continues else f"{row.label} ")
    name = "p.row.note" if row.is_minor else "p.row"
    return tag(name, label, tag("span", text), **{"data-key": row.label})


def _table(table: Table) -> Html | None:
    if not table.lines:
        return None
    head = None
    if table.header:
        head = tag("thead", tag("tr", *(tag("th", title) for title in table.header)))
    body = tag("tbody", *(_line(line, table) for line in table.lines))
    return tag("div.scroll", tag("table", head, body))


def _line(line: Line, table: Table) -> Html:
    # A narrow window shows each column's title beside its cell.
    titles = table.header or [""] * len(line.cells)
    cells = [
        tag("td", cell, **{"data-label": title})
        for title, cell in zip(titles, line.cells, strict=True)
    ]
    if not (under := _all(line.rows)):
        return tag("tr", *cells)
    wide_cell = tag("td", under, colspan=str(len(cells)))
    return join(tag("tr.goes-on", *cells), tag("tr.under", wide_cell))


def _segments(parts: Iterable[Part], named: bool) -> Html:
    """Draw the parts of a bar. If `named`, those with room for it show their names."""
    segments = []
    for part in parts:
        name = part.name if named and part.share >= _LEAST_NAMED_SHARE else ""
        segments.append(
            tag(
                f"div.{part.colour}",
                title=f"{part.name} {part.figure}",
                style=f"width:{part.share:.3%}",
                **{"data-name": name},
            )
        )
    return tag("div.bar", *segments)


def _legend(entries: Iterable[tuple[str, str]]) -> Html:
    """Draw a legend from pairs of a colour and a text."""
    items: list[Html] = []
    for colour, text in entries:
        # The comma shows only where a notebook is not trusted, and so has lost the styles.
        swatch = tag(f"i.{colour.replace(' ', '.')}", ", " if items else "")
        items.append(tag("span", swatch, text))
    return tag("div.legend", *items)


def _bar(bar: Bar) -> Html:
    entries = [(part.colour, f"{part.name} {part.figure}") for part in bar.named_parts]
    return tag(
        "div.whole",
        _row(Row(bar.label, bar.figure)),
        _segments(bar.parts, named=True),
        _legend(entries),
        **{"data-key": bar.label},
    )


def _bars(bars: Bars) -> Html:
    names = {part.colour: part.name for bar in bars.bars for part in bar.parts}
    rows = (
        join(tag("span", bar.label), _segments(bar.parts, False), tag("span.time", bar.figure))
        for bar in bars.bars
    )
    return join(tag("div.bars", *rows), _legend(names.items()))


def _card(card: Card) -> Html:
    name = f"article.finding.{card.mood}"
    if card.flag:
        name += ".first"
    return tag(
        name,
        tag(
            "div.what",
            tag("p.start", card.flag) if card.flag else None,
            tag("p.summary", prose(card.summary)),
            _all(card.blocks),
        ),
        tag("div.gain", card.gain) if card.gain else None,
        **{"data-key": card.key},
    )


def _patch(patch: Patch) -> Html:
    """Draw a patch, with those ways to take it that give git its exact bytes."""
    lines = patches.shown_lines(patch.diff)
    needs_field = "\N{NO-BREAK SPACE}" in patch.diff  # Chromium copies that only from a field
    can_be_copied = patches.survives_copying(patch.diff, keeps_line_ends=not needs_field)
    if patch.is_to_apply and not can_be_copied:
        offer = _offer_as_file(patch, f"{patches.WHY_NOT_COPY} So ")
        return join(offer, tag("pre.patch.only-to-read", *map(_patch_line, lines)))

    if needs_field:
        drawn = tag("textarea.patch", *map(verbatim, lines), readonly="", rows=str(len(lines) + 1))
        how_to_copy = "To copy the patch, click in it and press Ctrl+A and Ctrl+C."
    else:
        # A browser leaves the last line end out of a copy, and git needs the patch's own.
        drawn = tag("pre.patch", *map(_patch_line, lines), "\n")
        how_to_copy = "One click selects the whole patch, to copy."
    if not patch.is_to_apply:
        return drawn
    return join(drawn, _offer_as_file(patch, f"{how_to_copy} Or "))


def _offer_as_file(patch: Patch, opening: str) -> Html:
    """Return a note that goes on from `opening` with a link, which saves the patch's bytes."""
    data = base64.b64encode(patches.as_bytes(patch.diff)).decode()
    save = tag("a", "save it", href=f"data:text/plain;base64,{data}", download=_PATCH_FILE)
    closing = f" and run `git apply {_PATCH_FILE}`, or have `keras-gpuwatch try --fix` write it."
    return tag("p.note", opening, save, prose(closing))


def _patch_line(line: str) -> Html:
    if line.startswith(("+++ ", "--- ")):
        return tag("span", verbatim(line))
    return tag({"+": "span.added", "-": "span.removed"}.get(line[0], "span"), verbatim(line))


def _chart(chart: Chart) -> Html:
    from keras_gpuwatch.views.charts import draw  # pygal is slow to import

    caption = tag(
        "figcaption", tag("b", chart.title), _legend(chart.legend), tag("span.note", "by step")
    )
    return tag("figure", caption, tag("div.scroll", draw(chart)))


_DRAW: dict[type[Block], Callable[[Any], Html | None]] = {
    Heading: _heading,
    Row: _row,
    Table: _table,
    Bar: _bar,
    Bars: _bars,
    Patch: _patch,
    Card: _card,
    Chart: _chart,
    Section: _section,
    Fold: _fold,
}
