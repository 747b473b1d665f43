import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic import run_synthetic

import tiletune
from tiletune import Problem, TiletuneError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    problems = [Problem.gemm(m, 512, 256) for m in (16, 64, 1024)]
    problems += [Problem.gemm(64, 512, 256, layout="cr"), Problem.experts(64, 512, 256, 8)]
    run_synthetic(out, [*problems, Problem.trmm(256, 128)], trials=12)
    return out


@pytest.mark.parametrize(
    ("problem", "tuned_m"),
    [
        (Problem.gemm(1, 512, 256), 16),
        (Problem.gemm(31, 512, 256), 16),
        (Problem.gemm(32, 512, 256), 64),
        (Problem.gemm(300, 512, 256, alpha=2, name="any"), 1024),
        (Problem.gemm(16, 512, 256, layout="cr"), 64),
        (Problem.experts(999, 512, 256, 8), 64),
        (Problem.trmm(512, 128), 256),
        (Problem.gemm(63, 512, 256, layout="cr"), None),  # the kernel reads 8 rows at a time
        (Problem.gemm(16, 256, 512), None),
        (Problem.gemm(16, 512, 256, dtype="f16"), None),
        (Problem.gemm(16, 512, 256, bias=True), None),
        (Problem.gemm(16, 512, 256, beta=1), None),
        (Problem.experts(64, 512, 256, 16), None),
        (Problem.trmm(256, 128, fill="upper"), None),
    ],
    ids=str,
)
def test_lookup_finds_the_nearest_tuned_m(folder, problem, tuned_m):
    row = tiletune.load(folder).lookup(problem)
    assert (row and row["m"]) == tuned_m
    assert row is None or (row["problem"], row["layout"]) == (problem.kind, problem.layout)


def test_an_engine_imports_no_tuning_machinery(folder):
    script = (
        "import sys, tiletune\n"
        "assert tiletune.load(sys.argv[1]).lookup(tiletune.Problem.gemm(1, 512, 256))\n"
        "print(*{'optuna', 'pandas', 'jinja2'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, folder / "best.parquet"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == ""


def test_what_is_no_table_of_winners_is_refused(folder, tmp_path):
    best = pq.read_table(folder / "best.parquet")
    pq.write_table(best.replace_schema_metadata({"tiletune.format_version": "9"}), tmp_path / "new")
    pq.write_table(pa.table({"m": [1]}), tmp_path / "foreign")
    (tmp_path / "cut").write_bytes((folder / "best.parquet").read_bytes()[:500])
    for path, complaint in {
        tmp_path / "new": "format version 9, and this tiletune reads up to 2; upgrade",
        tmp_path / "foreign": "give a table that tiletune wrote",
        tmp_path / "cut": "no readable Parquet file",
        tmp_path / "absent": "does not exist",
        folder / "trials.parquet": "table of trials",
    }.items():
        with pytest.raises(TiletuneError, match=complaint):
            tiletune.load(path)


@pytest.mark.slow
def test_a_flipped_byte_is_refused_or_changes_no_row(folder, tmp_path):
    content, file = (folder / "best.parquet").read_bytes(), tmp_path / "best.parquet"
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    asked = Problem.gemm(64, 512, 256)
    row, refusals = tiletune.load(folder).lookup(asked), 0
    for at in range(0, len(content), 97):
        file.write_bytes(content[:at] + bytes([content[at] ^ 0x81]) + content[at + 1 :])
        try:
            found = tiletune.load(file).lookup(asked)
        except TiletuneError:
            refusals += 1
        else:  # Parquet has checksums for its pages, and none for its footer
            assert found == row or at >= footer
    assert refusals > 50
