"""The runs and tables that an export refuses."""

import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from made_up_runs import LAYERS, PLAIN, made_up_run

from tiletune import TiletuneError
from tiletune.export.winners import read_tuned


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("config", lambda text: text.replace('"bf16"', '"bf16\\n#error"')),
        ("config", lambda text: text.replace('"stages":3', '"stages":"3; int x"')),
        ("config", lambda text: "[]"),
        ("kernel", lambda text: "../../" + text),
        ("dtype", lambda text: text + "()"),
        ("arch", lambda text: text + "\n#error"),
        ("m", lambda number: None),
    ],
)
def test_text_from_a_table_is_checked_before_it_becomes_code(tmp_path, column, change):
    file = made_up_run(tmp_path, LAYERS[:1], "sm80", PLAIN) / "best.parquet"
    best = pq.read_table(file)
    rows = [row | {column: change(row[column])} for row in best.to_pylist()]
    pq.write_table(pa.Table.from_pylist(rows, best.schema), file)
    with pytest.raises(TiletuneError, match=r"damaged|unknown architecture|no configuration"):
        read_tuned(file)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (("--format", "bundle", "--trials"), "--trials is for"),
        (("--format", "csv", "--max-kernels", "2"), "--max-kernels is for"),
        (("--format", "bundle", "--out", "."), "is no part of a bundle"),
        (("--format", "bundle"), "cannot be had as it was timed"),
    ],
)
@pytest.mark.slow
def test_an_export_that_cannot_be_right_is_refused(tune, tmp_path, words, complaint):
    before = set(made_up_run(tmp_path, LAYERS[:1], "sm80", PLAIN).iterdir())
    done = tune("export", ".", *words)
    assert (done.returncode, set(tmp_path.iterdir())) == (2, before)
    assert complaint in done.stderr


@pytest.mark.parametrize(("arch", "family"), [("sm80", ""), ("sm90", "--family cutlass2x ")])
def test_an_outdated_run_names_the_command_that_renews_it(tmp_path, arch, family):
    file = made_up_run(tmp_path, LAYERS[:1], arch, PLAIN) / "best.parquet"
    best = pq.read_table(file)
    rows = [row | {"outdated": True} for row in best.to_pylist()]
    pq.write_table(pa.Table.from_pylist(rows, best.schema), file)
    command = f"`tune run --shapes {file} --arch {arch} {family}--out {tmp_path}`"
    with pytest.raises(TiletuneError, match=f"before an upgrade.*{re.escape(command)}"):
        read_tuned(file)
