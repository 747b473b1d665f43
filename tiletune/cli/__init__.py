"""The `tune` command. Commands import what they need when they run, to start quickly."""

import os
import signal
import sys
from typing import Annotated

import typer

import tiletune
from tiletune.cli import (
    audit,
    check,
    diff,
    doctor,
    merge,
    replay,
    report,
    results,
    run,
    shapes,
    space,
)
from tiletune.errors import TiletuneError

BAD_INPUT = 2

app = typer.Typer(
    help="Find the fastest correct GEMM, grouped GEMM or TRMM kernel for your shapes and GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    run.run,
    shapes.shapes,
    space.space,
    check.check,
    space.emit,
    audit.audit,
    results.show,
    report.report,
    results.export,
    replay.replay,
    merge.merge,
    diff.diff,
    doctor.doctor,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tiletune {tiletune.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print it and end."),
    ] = False,
) -> None:
    pass


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="tune")
    except TiletuneError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except BrokenPipeError:  # as in `tune show | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        print(
            f"error: {error.strerror or error}{place}; put that right and run the command again",
            file=sys.stderr,
        )
        sys.exit(BAD_INPUT)
