"""The parts that a page is made of. A string is always text: only `tag` makes markup."""

import re
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

Child = Element | str | None

# Control characters, those that reorder the text around them, and undecodable bytes of a path.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def tag(selector: str, *children: Child, **attributes: str) -> Element:
    """An element such as `td.number.slow`. A child that is None is left out."""
    name, *classes = selector.split(".")
    element = Element(name, {key: _printable(value) for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + _printable(child)
        elif child:
            element.text = (element.text or "") + _printable(child)
    return element


def table(headings: Sequence[str], rows: Iterable[Sequence[Child]]) -> Element:
    """A heading that starts with > is that of a column of numbers."""
    styles = [".number" if heading.startswith(">") else "" for heading in headings]

    def line(name: str, cells: Iterable[Child]) -> Element:
        return tag("tr", *(tag(name + s, cell) for s, cell in zip(styles, cells, strict=True)))

    head = tag("thead", line("th", (heading.lstrip(">") for heading in headings)))
    return tag("div.scroll", tag("table", head, tag("tbody", *(line("td", r) for r in rows))))


def panel(title: str, caption: str | None, *content: Child) -> Element:
    return tag("div.panel", tag("h3", title), note(caption) if caption else None, *content)


def note(text: str) -> Element:
    return tag("p.note", text)


def bar(share: float) -> Element:
    """A share of a whole, drawn and in figures."""
    filled = tag("i", style=f"width:{share:.1%}")
    return tag("span.bar", tag("span.track", filled), tag("span", percent(share)))


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def figure(value: float | None) -> str:
    """At least three significant digits for a time or a rate; a dash for none."""
    if value is None:
        return "\N{EN DASH}"
    return f"{value:,.1f}" if value >= 10 else f"{value:.2f}" if value >= 1 else f"{value:.3g}"


def ratio(value: float) -> str:
    return f"{value:.2f}\N{MULTIPLICATION SIGN}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)
