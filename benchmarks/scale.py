"""How time and memory grow from 100 to 1,000 problems, searching recorded times.

python benchmarks/scale.py [RECORDING...] [--trials N]

No recording has so many problems, so its own are repeated with other values of alpha, which
changes no kernel and no time. Each repeat is a study of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from fit_cost import FITTING

from tiletune.formats.run_folder import BEST_FILE, TRIALS_FILE
from tiletune.formats.table_reading import read_table
from tiletune.studies.storage.archive import SUFFIX, load_histories, write_recording

VARIED = FITTING / f"wgmma-varied{SUFFIX}"  # 42 problems, of up to 151 rows each


def write_repeated(sources: list[Path], count: int, path: Path) -> None:
    recorded = [history for source in sources for history in load_histories(source)]
    histories = []
    for index in range(count):
        history = recorded[index % len(recorded)]
        histories.append(replace(history, problem=replace(history.problem, alpha=2 + index)))
    write_recording(histories, path)


def measure(recording: Path, trials: int, out: Path) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of a core, and peak MiB."""
    command = [sys.executable, "-m", "tiletune", "replay", str(recording), "--sampler", "model"]
    command += ["--trials", str(trials), "--out", str(out)]
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{' '.join(command)} failed"
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="*", type=Path, default=[VARIED])
    parser.add_argument("--trials", type=int, default=80)
    options = parser.parse_args()

    print("| Problems | Trials | Seconds | CPU seconds | Peak MiB |\n|---|---|---|---|---|")
    figures = []
    for count in (100, 1000):
        with tempfile.TemporaryDirectory() as scratch:
            recording, out = Path(scratch, f"many{SUFFIX}"), Path(scratch, "out")
            with ProcessPoolExecutor(1) as pool:  # a child's peak starts from its parent's
                pool.submit(write_repeated, options.recordings, count, recording).result()
            figures.append(measure(recording, options.trials, out))
            assert read_table(out / BEST_FILE).num_rows == count
            cells = " | ".join(f"{figure:,.0f}" for figure in figures[-1])
            trials = read_table(out / TRIALS_FILE).num_rows
            print(f"| {count:,} | {trials:,} | {cells} |", flush=True)
    growth = " | ".join(f"{large / small:.1f}" for small, large in zip(*figures, strict=True))
    print(f"| Growth | | {growth} |")


if __name__ == "__main__":
    main()
