"""Draws blocks as plain text, for a terminal, a log file or a notebook's text twin."""

import textwrap
from collections.abc import Iterable, Sequence

from keras_gpuwatch.console import printable
from keras_gpuwatch.views import patches
from keras_gpuwatch.views.blocks import (
    Bar,
    Bars,
    Block,
    Card,
    Heading,
    Part,
    Patch,
    Row,
    Section,
    Table,
)

WIDTH = 100
_LABEL = 10
_BAR = 40
_GLYPHS = {"input_wait": "░", "compute": "█"}  # by colour
_OTHER_GLYPH = "▒"


def render(blocks: Iterable[Block]) -> str:
    """Return the blocks as lines of text."""
    lines: list[str] = []
    for line in _lines(blocks):
        if line or (lines and lines[-1]):  # two blocks may each ask for an empty line
            lines.append(line)
    return "\n".join(lines).rstrip()


def columns(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """Line `rows` up, with the first `left` columns flush left."""
    rows = [list(map(printable, cells)) for cells in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for cells in rows:
        flush_left = map(str.ljust, cells[:left], widths[:left])
        flush_right = map(str.rjust, cells[left:], widths[left:])
        lines.append("   ".join([*flush_left, *flush_right]).rstrip())
    return lines


def _lines(blocks: Iterable[Block], indent: str = "") -> list[str]:
    lines = []
    for block in blocks:
        match block:
            case Heading():
                lines += _heading(block)
            case Row():
                lines += _row("" if block.continues else indent + block.label, block.text)
            case Table():
                lines += _table(block)
            case Bar():
                lines += _bar(block)
            case Bars():
                lines += _bars(block)
            case Patch():
                lines += _patch(block)
            case Card():
                lines += _card(block)
            case Section():
                lines += ["", f"-- {printable(block.title)} ".ljust(WIDTH, "-")]
                lines += _lines(block.blocks)
    return lines


def _row(label: str, text: str | None) -> list[str]:
    return textwrap.wrap(
        printable(text or ""),
        WIDTH,
        initial_indent=f"{printable(label)} ".ljust(_LABEL),
        subsequent_indent=" " * _LABEL,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _heading(heading: Heading) -> list[str]:
    name = f"keras-gpuwatch {heading.command}".strip()
    state = heading.state
    if heading.last_step:
        state += f", last step at {heading.last_step}"
    return [
        f"== {name}: {printable(heading.title)} ".ljust(WIDTH, "=").rstrip(),
        *_row("Device", heading.device),
        *_row("State", state),
        *_row("Verdict", heading.answer),
    ]


def _card(card: Card) -> list[str]:
    # A patch starts at the left edge, so the rows of its card do too.
    has_patch = any(isinstance(block, Patch) for block in card.blocks)
    indent = "" if has_patch else "  "
    return _row(card.label, card.summary) + _lines([*card.blocks, Row("Gain", card.gain)], indent)


def _table(table: Table) -> list[str]:
    if not table.lines:
        return []
    rows = [line.cells for line in table.lines]
    if table.header:
        rows.insert(0, table.header)
    drawn = [[line] for line in columns(rows, table.text_columns)]
    if table.name_columns and max(len(line) for (line,) in drawn) > WIDTH:
        drawn = _on_two_lines(rows, table)
    lines = drawn.pop(0) if table.header else []
    for line, its_text in zip(table.lines, drawn, strict=True):
        lines += its_text + _lines(line.rows, indent="  ")
    return ["", *lines, ""] if table.header else lines


def _on_two_lines(rows: Sequence[Sequence[str]], table: Table) -> list[list[str]]:
    """Return the text of each row: its names, and under them the other columns, lined up."""
    count = table.name_columns
    others = columns([cells[count:] for cells in rows], table.text_columns - count)
    drawn = []
    for cells, rest in zip(rows, others, strict=True):
        names = printable(" | ".join(filter(None, cells[:count])))
        drawn.append([*textwrap.wrap(names, WIDTH, break_on_hyphens=False), f"  {rest}"])
    return drawn


def _glyph(part: Part) -> str:
    return _GLYPHS.get(part.colour, _OTHER_GLYPH)


def _glyphs(parts: Iterable[Part]) -> str:
    drawn = ""
    share_so_far = 0.0
    for part in parts:
        share_so_far += part.share
        drawn = drawn.ljust(round(_BAR * min(share_so_far, 1.0)), _glyph(part))
    return drawn.ljust(_BAR)


def _bar(bar: Bar) -> list[str]:
    lines = [f"{bar.label:<{_LABEL}}[{_glyphs(bar.parts)}] {bar.figure}", ""]
    for part in bar.named_parts:
        entry = f"{_glyph(part)} {part.name} {part.figure}"
        if len(lines[-1]) + len(entry) + 3 > WIDTH:
            lines.append("")
        lines[-1] = f"{lines[-1]}   ".ljust(_LABEL) + entry
    return lines


def _bars(bars: Bars) -> list[str]:
    rows = [(bar.label, f"[{_glyphs(bar.parts)}]", bar.figure) for bar in bars.bars]
    names = {
        _GLYPHS[part.colour]: part.name
        for bar in bars.bars
        for part in bar.parts
        if part.colour in _GLYPHS
    }
    legend = [f"{glyph} {name}" for glyph, name in {**names, _OTHER_GLYPH: "the rest"}.items()]
    return ["", *columns(rows, left=2), "   ".join(legend), ""]


def _patch(patch: Patch) -> list[str]:
    # A terminal would act on a carriage return, and leaves it out of a copy anyway.
    lines = [line.rstrip("\r\n") for line in patches.shown_lines(patch.diff)]
    lines = [line.replace("\r", patches.UNSHOWN) for line in lines]
    advice = []
    if patch.is_to_apply and not patches.survives_copying(patch.diff, keeps_line_ends=False):
        advice = _row(
            "Note", f"{patches.WHY_NOT_COPY} `keras-gpuwatch try --diff` prints its bytes."
        )
    return ["", *lines, "", *advice]
