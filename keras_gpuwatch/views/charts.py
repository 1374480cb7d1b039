"""Draws values over a fit's steps as SVG, with pygal. The page's style sheet gives the colours."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pygal
from pygal.style import Style

from keras_gpuwatch.views.markup import Html

_WIDTH = 1000
_LABEL_LENGTH = 13  # pygal sizes the margin by the longest label: padding lines the charts up


@dataclass(frozen=True)
class Series:
    colour: str  # a class of the style sheet
    points: Sequence[tuple[float, float]]  # (step, value)
    kind: Literal["area", "line"] = "line"


@dataclass(frozen=True)
class Band:
    """A range of steps, with the text that pointing at it shows."""

    first_step: int
    last_step: int
    text: str
    shaded: bool = False


def chart(
    series: Sequence[Series],
    bands: Sequence[Band],
    *,
    steps: int,
    label: Callable[[float], str],
    title: str,
    top: float | None = None,
    height: int = 110,
) -> Html:
    """Draw `series`, later ones in front. Charts with equal `steps` share their axis."""
    highest = max((value for one in series for _, value in one.points), default=0.0)
    if top and top >= highest:  # such as a card's capacity
        levels = [0.0, top / 2, top]
    else:
        levels = _ticks(max(highest, 1e-6), height // 40, cover=True)
    plot = pygal.XY(
        width=_WIDTH,
        height=height,
        margin=4,
        margin_top=8,
        margin_right=40,
        spacing=6,
        show_legend=False,
        xrange=(0.5, steps + 0.5),
        range=(0, levels[-1]),
        x_labels=[
            {"value": step, "label": f"{step:,.0f}"}
            for step in sorted({1, *_ticks(steps, 6, least=1)[1:]})
        ],
        y_labels=[{"value": value, "label": label(value).rjust(_LABEL_LENGTH)} for value in levels],
        truncate_label=-1,
        style=Style(label_font_size=12, major_label_font_size=12),
        css=[],
        js=[],  # the default is a script on another host
        no_prefix=True,
        disable_xml_declaration=True,
    )
    for one in series:
        dotted = one.kind == "line" and len(one.points) <= 40
        plot.add("", list(one.points), fill=one.kind == "area", show_dots=dotted, dots_size=3)
    plot.add_xml_filter(lambda root: _finish(root, plot, series, bands, title))
    return Html(plot.render())


def _ticks(top: float, most: int, least: float = 1e-12, cover: bool = False) -> list[float]:
    """Round values from 0 up to `top`, or just past it to `cover` it, in about `most` intervals."""
    rough = max(top / most, least)
    unit = 10.0 ** math.floor(math.log10(rough))
    interval = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    count = math.ceil(top / interval - 1e-9) if cover else int(top / interval + 1e-9)
    return [interval * i for i in range(count + 1)]


def _finish(
    root: Any, plot: Any, series: Sequence[Series], bands: Sequence[Band], title: str
) -> Any:
    """Drop pygal's script and style, name the colours, and add tooltips that need no script."""
    for node in list(root):
        if node.tag != "g":
            root.remove(node)
    root.attrib.pop("id", None)
    root.attrib.update({"role": "img", "aria-label": title, "preserveAspectRatio": "none"})
    root.set("style", f"--height:{plot.height}")
    for index, one in enumerate(series):
        for group in root.iter("g"):
            if f"serie-{index}" in group.get("class", "").split():
                group.set("class", f"drawn as-{one.kind} {one.colour}")
    layer = plot.svg.node(
        plot.nodes["graph"], transform=plot.nodes["plot"].get("transform"), class_="bands"
    )
    for band in bands:
        left, right = plot.view.x(band.first_step - 0.5), plot.view.x(band.last_step + 0.5)
        area = plot.svg.node(
            layer,
            "rect",
            x=round(left, 1),
            width=round(max(right - left, 1), 1),
            height=round(plot.view.height),
            class_="shaded" if band.shaded else None,
        )
        plot.svg.node(area, "title").text = band.text
    return root
