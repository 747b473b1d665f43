"""The heat map of tile shapes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import matplotlib
from matplotlib.colors import to_hex

from tiletune.studies.report.reading import Case, Entry

PALEST = 0.5  # the share of the best speed at which the colours end

Tile = tuple[bool, int, int]
"""Whether the operands are exchanged, which turns a tile on its side; tile_m; tile_n."""


@dataclass(frozen=True)
class Cell:
    """One tile's trials. `share` is its best speed over the problem's; 0 if none was timed."""

    trials: int
    time_us: float | None
    share: float
    won: bool

    @property
    def style(self) -> str:
        depth = max(0.0, (self.share - PALEST) / (1 - PALEST)) ** 2  # the last percent matter most
        colour = to_hex(matplotlib.colormaps["Blues"](0.12 + 0.76 * depth))
        return f"background:{colour}" + ";color:#fff" * (depth > 0.62)


@dataclass(frozen=True)
class TileMap:
    """One family's map: the values of tile_n, and a labelled row of cells for each tile_m."""

    family: str
    columns: list[int]
    rows: dict[str, list[Cell]]


def tile_maps(case: Case) -> list[TileMap]:
    """A map for each family whose trials have a tile_m and a tile_n."""
    maps = []
    for family, trials in case.families.items():
        tiles: dict[Tile, list[Entry]] = defaultdict(list)
        for trial in trials:
            if tile := _tile(trial):
                tiles[tile].append(trial)
        if not (tiles and (fastest_us := case.fastest_us)):
            continue
        won = _tile(case.winner) if case.winner and case.winner.family == family else None
        columns = sorted({n for _, _, n in tiles})
        rows = {
            "exchange, " * exchanged + str(m): [
                _cell(tiles[exchanged, m, n], fastest_us, (exchanged, m, n) == won) for n in columns
            ]
            for exchanged, m in sorted({tile[:2] for tile in tiles})
        }
        maps.append(TileMap(family, columns, rows))
    return maps


def _tile(entry: Entry) -> Tile | None:
    m, n = entry.axes.get("tile_m"), entry.axes.get("tile_n")
    if isinstance(m, int) and isinstance(n, int):
        return bool(entry.axes.get("exchange")), m, n
    return None


def _cell(trials: Sequence[Entry], fastest_us: float, won: bool) -> Cell:
    time_us = min((trial.time_us for trial in trials if trial.time_us), default=None)
    return Cell(len(trials), time_us, fastest_us / time_us if time_us else 0, won)
