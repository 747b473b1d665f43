"""The heat map of tile shapes."""

from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import matplotlib
from matplotlib.colors import to_hex

from tiletune.studies.report.markup import counted, figure, panel, tag
from tiletune.studies.report.reading import Case, Entry

PALEST = 0.5  # the share of the best speed at which the colours end
MOST_COLUMNS = 14  # in half the width of the page

Tile = tuple[bool, int, int]


def tile_panels(case: Case) -> list[Element]:
    """A map for each family whose trials have a tile_m and a tile_n."""
    panels = []
    for family, trials in case.families.items():
        tiles: dict[Tile, list[Entry]] = defaultdict(list)
        for trial in trials:
            if tile := _tile(trial):
                tiles[tile].append(trial)
        if tiles and case.fastest_us:
            caption = "Each tile's fastest trial, in % of the best speed. The winner's is outlined."
            won = _tile(case.winner) if case.winner and case.winner.family == family else None
            panels.append(panel(f"Tiles of {family}", caption, _map(tiles, case.fastest_us, won)))
            if len({n for _, _, n in tiles}) > MOST_COLUMNS:
                panels[-1].set("class", "panel wide")
    return panels


def _tile(entry: Entry) -> Tile | None:
    """An exchange of the operands turns a tile on its side, so it makes another tile."""
    m, n = entry.axes.get("tile_m"), entry.axes.get("tile_n")
    if isinstance(m, int) and isinstance(n, int):
        return bool(entry.axes.get("exchange")), m, n
    return None


def _map(tiles: dict[Tile, list[Entry]], fastest_us: float, won: Tile | None) -> Element:
    columns = sorted({n for _, _, n in tiles})
    lines = [tag("tr", tag("th", "tile_m \\ tile_n"), *(tag("th", str(n)) for n in columns))]
    for exchanged, m in sorted({tile[:2] for tile in tiles}):
        row = [(exchanged, m, n) for n in columns]
        cells = (_cell(tiles.get(tile, ()), fastest_us, tile == won) for tile in row)
        lines.append(tag("tr", tag("th", "exchange, " * exchanged + str(m)), *cells))
    return tag("div.scroll", tag("table.heat", *lines))


def _cell(trials: Sequence[Entry], fastest_us: float, won: bool) -> Element:
    if not trials:
        return tag("td", title="not tried")
    tried = counted(len(trials), "trial")
    times = [trial.time_us for trial in trials if trial.time_us]
    if not times:
        return tag("td.failed", "\N{MULTIPLICATION SIGN}", title=f"{tried}, none timed")
    share = fastest_us / min(times)
    depth = max(0.0, (share - PALEST) / (1 - PALEST)) ** 2  # the last few percent matter most
    colour = to_hex(matplotlib.colormaps["Blues"](0.12 + 0.76 * depth))
    return tag(
        "td.won" if won else "td",
        f"{share * 100:.0f}",
        style=f"background:{colour}" + ";color:#fff" * (depth > 0.62),
        title=f"{figure(min(times))} \N{MICRO SIGN}s; {tried}",
    )
