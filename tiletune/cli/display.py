"""Shows a run's progress on standard error: live on a terminal, and as plain lines elsewhere."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tiletune.studies.search.progress import Progress

PLAIN_INTERVAL_S = 5.0


@contextmanager
def live_progress() -> Iterator[Progress]:
    """Yield a `Progress` that is shown while the block runs. Its notes print afterwards too."""
    if sys.stderr.isatty():
        console = Console(stderr=True, highlight=False)
        progress = Progress(note=lambda text: console.print(Text(text), soft_wrap=True))
        with Live(
            console=console,
            get_renderable=lambda: _panel(progress),
            transient=True,
            redirect_stdout=False,
        ):
            yield progress
        return

    progress = Progress(note=lambda text: print(text, file=sys.stderr, flush=True))
    done = threading.Event()

    def report() -> None:
        while not done.wait(PLAIN_INTERVAL_S):
            if rows := _rows(progress):
                progress.note("; ".join(f"{label} {text}" for label, _, _, text in rows))

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield progress
    finally:
        done.set()
        reporter.join()


def _rows(progress: Progress) -> list[tuple[str, int, int, str]]:
    """Return a label, a count done, a total (0 for no bar) and a text for each line."""
    builds, rows = progress.builds(), []
    finished = builds.built + builds.cached + builds.failed
    if total := finished + builds.pending:
        text = f"{finished}/{total} ({builds.cached} cached, {builds.failed} failed)"
        rows.append(("builds", finished, total, text))
    if progress.trials:
        text = f"{progress.trials_done}/{progress.trials} at most"
        rows.append(("trials", progress.trials_done, progress.trials, text))
    if progress.best_us is not None:
        rows.append(("best so far", 0, 0, f"{progress.best_us:,.1f} us on {progress.problem}"))
    if rows:
        left = "" if progress.left_s is None else f", about {progress.left_s:.0f} s left"
        rows.append(("time", 0, 0, f"{progress.elapsed_s:.0f} s{left}"))
    return rows


def _panel(progress: Progress) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    for label, done, total, text in _rows(progress):
        line = Table.grid(padding=(0, 2))
        line.add_row(*([ProgressBar(total, done, width=30)] if total else []), Text(text))
        grid.add_row(Text(label, style="bold"), line)
    return grid
