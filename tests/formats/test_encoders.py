import csv
import io
import json

import pyarrow as pa
import pytest

from tiletune.formats.encoders import ENCODERS

FORMULAS = ["=1+1", "+1", "-1+2", "@SUM(A1)", " =1", "\t1", "\r1", "\n=1", "\xa0=1", "\uff1d1"]


def exported(table):
    return list(csv.DictReader(io.StringIO(ENCODERS["csv"](table).decode(), newline="")))


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
def test_csv_keeps_text_from_becoming_a_formula(kind):
    table = pa.table({key: pa.array(FORMULAS, kind) for key in ("name", "message")})
    assert exported(table) == [{"name": f"'{t}", "message": f"'{t}"} for t in FORMULAS]


def test_csv_leaves_other_text_and_negative_numbers_alone():
    names = ["qkv", "a=b", 'x",=1', "two\n=lines", "\u5c42", None]
    rows = exported(pa.table({"name": names, "alpha": [-1.5] * len(names)}))
    assert rows == [{"name": name or "", "alpha": "-1.5"} for name in names]


def test_json_keeps_names_exactly():
    rows = json.loads(ENCODERS["json"](pa.table({"name": FORMULAS})))
    assert [row["name"] for row in rows] == FORMULAS
