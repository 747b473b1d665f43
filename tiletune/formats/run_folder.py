"""The files in a run's folder, and the versions of what tiletune stores."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from tiletune.errors import TiletuneError
from tiletune.formats.abi import FORMAT_1_FLAGS, flags
from tiletune.space.problem import Problem

# The newest version of each format. A reader takes every version from 1 up to it, and a writer
# gives the lowest that expresses the content.
# The newest of each holds the problems that format 1 lacks: see `version_for`.
STUDY_FORMAT = 3  # 2: a study that follows an earlier one of the same problem
TABLE_FORMAT = 2
RECORDING_FORMAT = 2
FORMAT_VERSION = 2  # of bundles

VERSION_KEY = "tiletune.format_version"
ENVIRONMENT_KEY = "tiletune.environment"
EXPORT_KEY = "tiletune.export"

JOURNAL_FILE = "study.journal"
TRIALS_FILE = "trials.parquet"
EARLIER_FILE = "trials.earlier.parquet"
BEST_FILE = "best.parquet"
PREDICTED_FILE = "best.predicted.parquet"
LOCK_FILE = ".lock"
LAG_FILE = ".tables-lag"  # is there while the tables may be behind the journal
MEASURED_TABLES = (TRIALS_FILE, EARLIER_FILE, BEST_FILE)
RUN_FILES = (JOURNAL_FILE, *MEASURED_TABLES, PREDICTED_FILE, LOCK_FILE, LAG_FILE)
EXPORT_FOLDER = "export"
MANIFEST_FILE = "bundle.json"  # marks a folder as a bundle, and no run's

# Names that were free for a user's axes in format 1, and that tables have since taken.
LATER_COLUMNS = frozenset(
    {"out_dtype", "top_k", "activation", "weight_format", "outdated", "environment"}
)


def axis_column(axis: str) -> str:
    """The name of the column that holds an axis."""
    return f"axis.{axis}" if axis in LATER_COLUMNS else axis


def axis_columns(columns: Sequence[str]) -> Sequence[str]:
    """Those of a table's columns that hold axes. They lie between `family` and `config`."""
    return columns[columns.index("family") + 1 : columns.index("config")]


def version_for(problems: Iterable[Problem], usual: int = 1, newer: int = 2) -> int:
    """The version to write: `newer` if a problem has a feature that format 1 lacks.

    Release 0.1.0 would misread such a problem, so it must refuse the file.
    """
    return newer if any(flags(each.row_major) & ~FORMAT_1_FLAGS for each in problems) else usual


def require_known_format(version: object, path: Path | str, newest: int = FORMAT_VERSION) -> None:
    """Refuse a file whose format version is not between 1 and `newest`."""
    if str(version) not in map(str, range(1, newest + 1)):
        raise TiletuneError(
            f"{path} has format version {version}, and this tiletune reads up to {newest}; "
            f"upgrade tiletune"
        )


def find_table(path: Path, trials: bool = False) -> Path:
    """The file itself, or a folder's table: its trials, or its winners, measured if it has any."""
    names = [TRIALS_FILE] if trials else [BEST_FILE, PREDICTED_FILE]
    for candidate in (path, *(path / name for name in names)):
        if candidate.is_file():
            return candidate
    if (path / JOURNAL_FILE).is_file():
        raise TiletuneError(f"{path} has no {names[0]}; `tune replay {path}` rebuilds it")
    missing = f"{path} has no {names[0]}" if path.exists() else f"{path} does not exist"
    raise TiletuneError(f"{missing}; give the --out folder of a run, or one of its tables")
