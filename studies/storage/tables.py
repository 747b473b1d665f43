"""The Parquet tables of a run. docs/tables.md is the reference for their columns."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import pyarrow as pa

import tiletune
from tiletune.formats import run_folder as table_format
from tiletune.formats.encoders import ENCODERS
from tiletune.formats.fleet import gpu_folders, join_tables
from tiletune.formats.table_reading import read_table
from tiletune.space.problem import Problem
from tiletune.studies.records import History, KernelRecord, TrialRecord
from tiletune.studies.storage.folder import make_way_for_tables
from tiletune.system.atomic_files import replace_file

Row = dict[str, Any]


def _columns(*groups: tuple[pa.DataType, str]) -> list[pa.Field]:
    return [pa.field(name, kind) for kind, names in groups for name in names.split()]


_TEXT, _INT, _REAL, _FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_TYPES = {"int": _INT, "float": _REAL, "bool": _FLAG}
_PROBLEM = _columns(
    (_TEXT, "problem name"),
    (_INT, "m n k"),
    (_TEXT, "dtype layout"),
    (_INT, "batch"),
    (_REAL, "alpha beta"),
    (_FLAG, "bias"),
    (_INT, "groups"),
    (_TEXT, "sizes side fill diag"),
    (_FLAG, "trans conj"),
    (_TEXT, "scales"),
    (_FLAG, "fast_accum"),
    (_TEXT, "expert_counts"),
    (_REAL, "weight"),
)
_PROBLEM += [  # the fields that `Problem` has gained since format 1
    pa.field(each.name, _TYPES.get(str(each.type).removesuffix(" | None"), _TEXT))
    for each in fields(Problem)
    if each.name not in {"kind", *(column.name for column in _PROBLEM)}
]
_PROBLEM += _columns((_TEXT, "arch family"))
_KERNEL = _columns(
    (_TEXT, "config kernel kernel_hash"),
    (_INT, "registers spill_bytes trial"),
    (_FLAG, "measured"),
    (_REAL, "time_us time_low_us time_high_us tflops roofline_share error"),
    (_INT, "samples clock_mhz"),
    (_TEXT, "throttle device"),
    (_FLAG, "outdated"),
)
_BEST = _columns(
    (_TEXT, "baseline"),
    (_REAL, "baseline_us baseline_error speedup"),
    (_FLAG, "baseline_faster"),
    (_TEXT, "target_hash"),
)
_TRIALS = _columns((_TEXT, "status message"), (_REAL, "drift cost_s"))


def best_table(histories: Sequence[History]) -> pa.Table:
    """A row for each problem that has a working kernel."""
    rows = []
    for history in histories:
        if (winner := history.winner) is None:
            continue
        row = _trial_row(history, winner)
        row["target_hash"] = history.target_hashes.get(winner.kernel.kernel)
        if history.final and (baseline := history.final.comparison.baseline):
            row["baseline"] = history.final.comparison.baseline_name
            row["baseline_us"], row["baseline_error"] = baseline.time_us, baseline.error
            row["speedup"] = history.final.comparison.speedup(winner.result)
            row["baseline_faster"] = row["speedup"] < 1
        rows.append(row)
    return _table(rows, _BEST, _environment(histories), _problems(histories))


def trials_table(histories: Sequence[History]) -> pa.Table:
    """A row for each trial, failures included."""
    rows = [_trial_row(history, trial) for history in histories for trial in history.trials]
    return _table(rows, _TRIALS, _environment(histories), _problems(histories))


def earlier_table(histories: Sequence[History]) -> pa.Table:
    """A row for each trial from before an upgrade, with the environment that it was timed in."""
    rows = [
        _trial_row(old, trial) | {"outdated": True, "environment": json.dumps(old.environment)}
        for history in histories
        for old in history.earlier
        for trial in old.trials
    ]
    extra = [*_columns((_TEXT, "environment")), *_TRIALS]
    return _table(rows, extra, _environment(histories), _problems(histories))


def predicted_table(
    choices: Mapping[Problem, KernelRecord], environment: Mapping[str, str]
) -> pa.Table:
    """The columns of `best_table`, with every measurement null."""
    rows = [
        _kernel_row(problem, kernel, environment)
        | {"measured": False, "target_hash": kernel.kernel_hash}
        for problem, kernel in choices.items()
    ]
    return _table(rows, _BEST, environment, choices)


def write_table(table: pa.Table, path: Path) -> None:
    """Write one table over whatever is there."""
    replace_file(path, ENCODERS["parquet"](table))


def write_tables(histories: Sequence[History], folder: Path) -> None:
    """Write a run's tables, over nothing but tables that tiletune wrote."""
    make_way_for_tables(folder)
    if any(history.earlier for history in histories):
        write_table(earlier_table(histories), folder / table_format.EARLIER_FILE)
    write_table(trials_table(histories), folder / table_format.TRIALS_FILE)
    write_table(best_table(histories), folder / table_format.BEST_FILE)


def write_joined_tables(folder: Path) -> None:
    """Write the winners and the trials of all GPUs of a merged run, from each one's own tables."""
    make_way_for_tables(folder)
    for name in (table_format.TRIALS_FILE, table_format.BEST_FILE):
        parts = [read_table(part / name) for part in gpu_folders(folder)]
        write_table(join_tables(parts), folder / name)


def _problems(histories: Sequence[History]) -> list[Problem]:
    return [history.problem for history in histories if history.trials or history.earlier]


def _environment(histories: Sequence[History]) -> Mapping[str, str]:
    """That of the newest times."""
    newest = max(histories, key=lambda h: (not h.outdated, len(h.earlier)), default=None)
    return newest.environment if newest else {}


def _kernel_row(problem: Problem, kernel: KernelRecord, environment: Mapping[str, str]) -> Row:
    axes = {table_format.axis_column(name): value for name, value in kernel.axes.items()}
    return {**problem.to_row(), "arch": environment["arch"], **vars(kernel), "axes": axes}


def _trial_row(history: History, trial: TrialRecord) -> Row:
    result = trial.result
    row = _kernel_row(history.problem, trial.kernel, history.environment) | vars(result)
    row |= {"trial": trial.number, "status": str(result.status), "measured": result.ok}
    row["device"] = history.environment["device"]
    row["outdated"] = history.outdated
    if result.ok:
        row["time_us"], row["samples"] = result.time_us, len(result.samples_us)
        row["time_low_us"], row["time_high_us"] = result.interval_us
        row["tflops"] = history.problem.flops / result.time_us / 1e6
        row["roofline_share"] = history.roofline_us / result.time_us
    return row


def _table(
    rows: list[Row],
    extra: list[pa.Field],
    environment: Mapping[str, str],
    problems: Iterable[Problem],
) -> pa.Table:
    """Each family brings its own axes; a row has nulls for those of the others."""
    types: dict[str, set[str]] = {}
    for row in rows:
        for name, value in row["axes"].items():
            types.setdefault(name, set()).update([type(value).__name__] * (value is not None))
    axes = {name: _TYPES.get("".join(seen), _TEXT) for name, seen in types.items()}
    for row in rows:  # an axis whose values are of several types is text
        for name, value in row["axes"].items():
            row[name] = str(value) if axes[name] is _TEXT and value is not None else value
    metadata = {
        table_format.VERSION_KEY: str(table_format.version_for(problems)),
        "tiletune.version": tiletune.__version__,
        table_format.ENVIRONMENT_KEY: json.dumps(environment),
    }
    schema = pa.schema([*_PROBLEM, *axes.items(), *_KERNEL, *extra], metadata=metadata)
    return pa.Table.from_pylist(rows, schema=schema)
