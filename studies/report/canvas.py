"""Matplotlib's charts as inline SVG. No name from a table passes through Matplotlib."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from xml.etree import ElementTree

import matplotlib.style
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

INK, MUTED, FAINT, BLUE, RED = "#1c2430", "#5d6878", "#e6e9ee", "#2563c9", "#c8402f"
PALETTE = (
    *(BLUE, "#e08600", "#12946b", "#a347ba", "#d6456b"),
    *("#1aa3c4", "#8a6240", "#7f9c13", "#39406e", "#8b93a1"),
)
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.edgecolor": "#c3c9d3",
    "axes.labelcolor": MUTED,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": FAINT,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 6,
}


LegendKey = tuple[str, str, str]
"""A mark (dot, ring, line or cross), a colour and a text."""


@dataclass(frozen=True)
class Chart:
    """A chart for the page. If there is nothing to draw, the caption says why."""

    title: str
    caption: str
    svg: str = ""
    legend: Sequence[LegendKey] = ()


@contextmanager
def chart(x_label: str, y_label: str, height: float = 3.1) -> Iterator[Axes]:
    """Axes in the report's style, whatever the user's own settings of Matplotlib are."""
    with matplotlib.style.context(["default", _STYLE]):
        # Fixed margins: working them out costs more than drawing, and there is a chart a problem.
        axes = Figure(figsize=(6, height)).add_axes((0.11, 0.48 / height, 0.87, 1 - 0.58 / height))
        axes.set(xlabel=x_label, ylabel=y_label)
        yield axes


def label_logarithmic(axis: Axis, base: int = 10) -> None:
    """Plain numbers on a logarithmic axis, of a spacing that suits its range."""
    low, high = axis.get_view_interval()
    locator: ticker.Locator
    if base == 10 and high / low < 5:
        locator = ticker.MaxNLocator(6, steps=[1, 2, 5, 10])
    else:
        between = (1, 2, 5) if base == 10 and high / low < 500 else (1,)
        locator = ticker.LogLocator(base, between, numticks=9)
    axis.set_major_locator(locator)
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))


def linked_dots(axes: Axes, points: Mapping[str, tuple[float, float]], colour: str) -> None:
    """A dot for each link. Older Matplotlibs drop a lone link, so the list has one to spare."""
    xs, ys = zip(*points.values(), strict=True)
    axes.scatter(xs, ys, s=26, color=colour, zorder=4).set_urls([*points, None])


def inline(axes: Axes, name: str, description: str, tips: Mapping[str, str] = {}) -> str:
    """The chart as SVG markup. `name` is unique in the page; `tips` has a text for each link."""
    drawn = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": name}):
        axes.figure.figure.savefig(drawn, format="svg", transparent=True)
    root = ElementTree.fromstring(drawn.getvalue())
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {key.rpartition("}")[2]: value for key, value in element.items()}
        element.text = element.text if element.tag == "text" else None
        element.tail = None
        if element.tag == "g":  # every chart numbers its groups alike
            element.attrib.pop("id", None)
        elif element.tag == "a":
            element.attrib.pop("target", None)
            ElementTree.SubElement(element, "title").text = tips[element.attrib["href"]]
        elif element.tag == "text":  # the page's font
            element.set("style", re.sub(r"font(-family)?:[^;]*;?", "", element.get("style", "")))
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if child.tag not in ("metadata", "style")]
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "group", "aria-label": description}
    return ElementTree.tostring(root, "unicode", method="html")
