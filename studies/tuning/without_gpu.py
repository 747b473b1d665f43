"""A run without a GPU: the cost model chooses, and the compiler confirms that it builds."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path

import pyarrow as pa

from tiletune.codegen.artifact import Artifact
from tiletune.errors import TiletuneError
from tiletune.formats.ownership import not_ours
from tiletune.formats.run_folder import PREDICTED_FILE, axis_columns
from tiletune.formats.signatures import kind_of
from tiletune.formats.table_reading import read_winners
from tiletune.runner.evaluator import BuildService
from tiletune.space.enumeration import Space
from tiletune.space.problem import Problem
from tiletune.space.ranking import rank
from tiletune.space.target import Hardware
from tiletune.studies.records import KernelRecord, keeping_labels
from tiletune.studies.storage import tables
from tiletune.studies.storage.folder import lock_folder

BUILT_AT_ONCE = 2  # for each problem
MOST_BUILT = 8


def run_without_gpu(
    folder: Path,
    spaces: Mapping[Problem, Sequence[Space]],
    environment: Mapping[str, str],
    hardware: Hardware,
    builder: BuildService,
    capability: int,
) -> pa.Table:
    """Add these problems' predicted winners to the folder's table, and return their rows."""
    path = folder / PREDICTED_FILE
    with lock_folder(folder):
        held = _held_predictions(path, environment["arch"])
        stored = {problem: problem for problem in held}
        winners = {
            keeping_labels(problem, stored.get(problem, problem)): kernel
            for problem, kernel in predict_winners(spaces, hardware, builder, capability).items()
        }
        others = {problem: kernel for problem, kernel in held.items() if problem not in winners}
        tables.write_table(tables.predicted_table(others | winners, environment), path)
    return tables.predicted_table(winners, environment)


def predict_winners(
    spaces: Mapping[Problem, Sequence[Space]],
    hardware: Hardware,
    builder: BuildService,
    capability: int,
) -> dict[Problem, KernelRecord]:
    """For each problem, the best-ranked kernel that builds, and does so without spilling."""
    ranked = {problem: rank(legal, hardware, MOST_BUILT) for problem, legal in spaces.items()}
    winners: dict[Problem, KernelRecord] = {}
    for start in range(0, MOST_BUILT, BUILT_AT_ONCE):
        batch = [
            (problem, candidate.config)
            for problem, candidates in ranked.items()
            if problem not in winners
            for candidate in candidates[start : start + BUILT_AT_ONCE]
        ]
        futures = builder.submit([config for _, config in batch], capability)
        for (problem, config), future in zip(batch, futures, strict=True):
            built = future.result()
            if isinstance(built, Artifact) and (
                problem not in winners or (winners[problem].spill_bytes and not built.spill_bytes)
            ):
                winners[problem] = KernelRecord.of(config, built)
    return {problem: winners[problem] for problem in ranked if problem in winners}


def _held_predictions(path: Path, arch: str) -> dict[Problem, KernelRecord]:
    """The rows that earlier runs without a GPU left in the folder."""
    if not path.exists():
        return {}
    if kind_of(path) is None:
        raise not_ours(path)
    table = read_winners(path)
    axes = axis_columns(table.column_names)
    held = {}
    for row in table.to_pylist():
        if row["arch"] != arch:
            raise TiletuneError(
                f"{path} holds predictions for {row['arch']}, and this run is for {arch}; use "
                f"another --out"
            )
        row["axes"] = {name: row[name] for name in axes if row[name] is not None}
        values = {each.name: row.get(each.name) for each in fields(KernelRecord)}
        held[Problem.from_row(row)] = KernelRecord(**values)
    return held
