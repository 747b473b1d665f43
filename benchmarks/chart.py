"""Draws the figures of hopper.py.

python benchmarks/chart.py tune-out/benchmark-hopper/hopper.json docs/speedups.png
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(source: str, picture: str) -> None:
    suites = json.loads(Path(source).read_text())
    figure = Figure(figsize=(8, 0.45 * len(suites) + 1.2), layout="constrained")
    axes, labels = figure.subplots(), []
    for place, (suite, rows) in enumerate(suites.items()):
        baseline = next(iter(rows[0]["speedups"]))
        speedups = [row["speedups"][baseline] for row in rows]
        mean = statistics.geometric_mean(speedups)
        axes.scatter(speedups, [place] * len(rows), s=22, alpha=0.45, color="#2563c9", linewidths=0)
        axes.scatter([mean], [place], marker="|", s=420, color="black")
        labels.append(f"{suite}: {mean:.2f}\n{baseline}")
    axes.axvline(1, color="grey", linestyle="--", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([1, 1.25, 1.5, 2, 3], ["1", "1.25", "1.5", "2", "3"])
    axes.minorticks_off()
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.invert_yaxis()
    axes.set_xlabel("speed-up; a dot for each problem, and a bar at the geometric mean")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
