"""Numbers and text as the report shows them. Each function is also a filter in its templates."""

import re

# Control characters, those that reorder the text around them, and undecodable bytes of a path.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def percent(share: float) -> str:
    """A whole percentage, which is never 0% for a share above 0."""
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def figure(value: float | None) -> str:
    """At least three significant digits for a time or a rate; a dash for none."""
    if value is None:
        return "\N{EN DASH}"
    return f"{value:,.1f}" if value >= 10 else f"{value:.2f}" if value >= 1 else f"{value:.3g}"


def ratio(value: float) -> str:
    """A speed-up, with its multiplication sign."""
    return f"{value:.2f}\N{MULTIPLICATION SIGN}"


def counted(count: int, noun: str) -> str:
    """Such as `1 trial` or `2,000 trials`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """The text with a replacement mark for each character that a page must not hold."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)
