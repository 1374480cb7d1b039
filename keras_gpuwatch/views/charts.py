"""Draws values over a fit's steps as SVG, with pygal. The page's style sheet gives the colours."""

import math
from typing import Any

import pygal
from pygal.style import Style

from keras_gpuwatch.views.blocks import Chart
from keras_gpuwatch.views.markup import Html

_WIDTH = 1000
_LABEL_LENGTH = 13  # pygal sizes the margin by the longest label: padding lines the charts up


def draw(chart: Chart) -> Html:
    """Return the chart as SVG. Charts with equal `steps` share their axis."""
    steps, height = chart.steps, chart.height
    highest = max((value for series in chart.series for _, value in series.points), default=0.0)
    if chart.top and chart.top >= highest:
        levels = [0.0, chart.top / 2, chart.top]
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
        y_labels=[
            {"value": value, "label": chart.label(value).rjust(_LABEL_LENGTH)} for value in levels
        ],
        truncate_label=-1,
        style=Style(label_font_size=12, major_label_font_size=12),
        css=[],
        js=[],  # the default is a script on another host
        no_prefix=True,
        disable_xml_declaration=True,
    )
    for series in chart.series:
        is_area = series.kind == "area"
        has_dots = not is_area and len(series.points) <= 40
        plot.add("", list(series.points), fill=is_area, show_dots=has_dots, dots_size=3)
    plot.add_xml_filter(lambda root: _finish(root, plot, chart))
    return Html(plot.render())


def _ticks(top: float, most: int, least: float = 1e-12, cover: bool = False) -> list[float]:
    """Round values from 0 up to `top`, or just past it to `cover` it, in about `most` intervals."""
    rough = max(top / most, least)
    unit = 10.0 ** math.floor(math.log10(rough))
    interval = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    count = math.ceil(top / interval - 1e-9) if cover else int(top / interval + 1e-9)
    return [interval * i for i in range(count + 1)]


def _finish(root: Any, plot: Any, chart: Chart) -> Any:
    """Drop pygal's script and style, name the colours, and add tooltips that need no script."""
    for node in list(root):
        if node.tag != "g":
            root.remove(node)
    root.attrib.pop("id", None)
    root.attrib.update({"role": "img", "aria-label": chart.title, "preserveAspectRatio": "none"})
    root.set("style", f"--height:{plot.height}")
    for index, series in enumerate(chart.series):
        for group in root.iter("g"):
            if f"serie-{index}" in group.get("class", "").split():
                group.set("class", f"drawn as-{series.kind} {series.colour}")
    layer = plot.svg.node(
        plot.nodes["graph"], transform=plot.nodes["plot"].get("transform"), class_="bands"
    )
    for band in chart.bands:
        left = plot.view.x(band.first_step - 0.5)
        right = plot.view.x(band.last_step + 0.5)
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
