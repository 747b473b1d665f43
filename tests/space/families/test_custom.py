"""Users' own rules and families, through public names alone."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import tiletune
from tiletune import Problem, TiletuneError
from tiletune.codegen import nvcc
from tiletune.codegen.render import render
from tiletune.formats.run_folder import LATER_COLUMNS
from tiletune.runner import machine
from tiletune.space import families
from tiletune.space.families import config_from_key, legal_spaces
from tiletune.space.target import TARGETS
from tiletune.space.user.overrides import UserSpace
from tiletune.space.verdict import check_keys
from tiletune.studies.records import KernelRecord
from tiletune.studies.storage import tables

EXAMPLES = Path(__file__).parents[3] / "examples"
PROBLEM = Problem.gemm(64, 64, 64, dtype="f32")


@pytest.fixture(autouse=True)
def only_our_families_remain():
    ours = set(families.FAMILIES)
    yield
    for name in families.FAMILIES.keys() - ours:
        del families.FAMILIES[name]


@pytest.fixture
def template(tmp_path):
    path = tmp_path / "mine.cu.j2"
    path.write_text("{% for config in kernels %}{{ config.tile }} {{ config.dtype }}{% endfor %}")
    return path


def own_space(problem=PROBLEM):
    return legal_spaces(problem, TARGETS["sm80"], ["mine"])[0]


def run_example(name, out, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(out)])
    assert not re.search(r"(from|import) tiletune\.", (EXAMPLES / name).read_text())
    assert set(re.findall(r"tiletune\.(\w+)", (EXAMPLES / name).read_text())) < {*tiletune.__all__}
    (row,) = runpy.run_path(str(EXAMPLES / name))["result"].best.to_dict("records")
    return row


@pytest.mark.compiler
def test_the_example_of_rules_obeys_them(tmp_path, monkeypatch):
    if machine.find_machine().device is None:  # only the choice is in question, so build nothing
        monkeypatch.setattr(nvcc, "compile_library", lambda *_: nvcc.Compiled(b"a library", ""))
        monkeypatch.setenv("TILETUNE_CACHE", str(tmp_path / "cache"))
    row = run_example("own_rule.py", tmp_path / "out", monkeypatch)
    assert 4128 % row["tile_k"] == 0
    assert 2 * config_from_key(row["config"]).smem_bytes <= TARGETS["sm80"].smem_bytes


@pytest.mark.compiler
def test_the_example_of_a_family_builds(tmp_path, monkeypatch):
    row = run_example("own_family.py", tmp_path, monkeypatch)
    assert row["family"] == "patches"
    assert row["registers"] > 16
    assert 32 <= (row["tile"] // row["patch"]) ** 2 <= 1024


def test_a_family_is_enumerated_checked_and_rendered(template):
    @tiletune.rule
    def wide_tiles_are_padded(config, target):
        return "pad it" if config.tile > 16 and not config.padded else None

    axes = {"tile": [16, 32], "padded": [False, True], "order": ["kMN", "kNM"]}
    tiletune.add_family(
        "mine", template, axes=axes, launch_axes={"waves": [1, 4]}, rules=[wide_tiles_are_padded]
    )
    space = own_space()
    assert (len(space.kernels), space.total) == (6, 8)
    last = space.launches(space.kernels[-1])[-1]
    assert last.launch_options == (4,)
    assert config_from_key(last.key) == last == space.family.parse(last.values())[0]
    assert render(space.family, [last]) == "32 f32"
    assert check_keys({"family": "mine", "tile": 32}).fix
    assert "mine" not in families.families_for(None, None)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"name": "wgmma"}, "one of tiletune's families"),
        ({"name": "my kernel"}, "cannot name a family"),
        ({"template": "nowhere.j2"}, "cannot read the template"),
        ({"axes": [16]}, "give a dict"),
        ({"axes": {"tile": []}}, "give a list"),
        ({"axes": {"tile": 16}}, "give a list"),
        ({"axes": {"tile": [1, "x"]}}, "all int or all str"),
        ({"axes": {"tile": ["a; b"]}}, "a word of up to 64"),
        ({"axes": {"m": [1]}}, "cannot name an axis"),
        ({"axes": {"class": [1]}}, "cannot name an axis"),
        ({"launch_axes": {"tile": [1]}}, "in both"),
        ({"launch_axes": {"order": ["x"]}}, "all int"),
        ({"launch_axes": {f"x{i}": [1] for i in range(9)}}, "keep 8 at most"),
        ({"rules": [len]}, "is no rule"),
        ({"cost": 2}, "give a function"),
    ],
)
def test_a_bad_family_is_refused_with_the_remedy(template, changes, complaint):
    with pytest.raises(TiletuneError, match=complaint):
        tiletune.add_family(
            **{"name": "mine", "template": template, "axes": {"tile": [8]}} | changes
        )
    assert "mine" not in families.FAMILIES


def test_no_axis_can_take_a_tables_column(template):
    columns = {*tables.best_table([]).column_names, *tables.trials_table([]).column_names}
    tiletune.add_family("mine", template, axes=dict.fromkeys(LATER_COLUMNS, (1,)))
    for column in columns - LATER_COLUMNS:
        with pytest.raises(TiletuneError, match="cannot name an axis"):
            tiletune.add_family("mine", template, axes={column: [1]})


@pytest.mark.parametrize(("text", "complaint"), [("\n{% for %}", "line 2"), ("{{ x }}", "'x'")])
def test_a_bad_template_is_named(template, text, complaint):
    template.write_text(text)
    tiletune.add_family("mine", template, axes={"tile": [8]})
    space = own_space()
    with pytest.raises(TiletuneError, match=f"cannot render .*mine.cu.j2.*{complaint}"):
        render(space.family, space.kernels)


def test_a_rule_must_answer_with_a_reason():
    predicate = tiletune.rule(lambda config, target: config.tile_m <= 64)
    with pytest.raises(TiletuneError, match="returned True; return None to accept"):
        legal_spaces(PROBLEM, TARGETS["sm80"], user=UserSpace.of_rules([predicate]))


def test_rules_that_leave_nothing_are_named(tmp_path):
    @tiletune.problem_rule
    def nothing_pleases(config, problem):
        return f"m is {problem.m}"

    tiletune.add_family("mine", EXAMPLES / "own_family.cu.j2", axes={"tile": [8, 16]})
    with pytest.raises(TiletuneError, match="nothing_pleases removed 2: m is 64"):
        tiletune.tune(PROBLEM, family="mine", rules=[nothing_pleases], out=tmp_path)


def test_an_axis_named_like_a_later_column_stays_an_axis(template, tmp_path):
    tiletune.add_family("mine", template, axes={"activation": ["relu"], "outdated": [True]})
    (config,) = own_space().kernels
    kernel = KernelRecord("mine", config.key, config.values("axis"), config.kernel_name, "0" * 32)
    table = tables.predicted_table({PROBLEM: kernel}, {"arch": "sm80"})
    assert table["axis.activation"].to_pylist() == ["relu"]
    assert table["activation"].to_pylist() == [None]

    released = table.drop_columns([name for name in table.column_names if name in LATER_COLUMNS])
    released = released.rename_columns([n.removeprefix("axis.") for n in released.column_names])
    path = tmp_path / "best.predicted.parquet"
    tables.write_table(released.replace_schema_metadata(table.schema.metadata), path)
    row = tiletune.load(path, allow_predicted=True).lookup(PROBLEM)
    assert (row["axis.activation"], row["axis.outdated"]) == ("relu", True)


def test_a_stored_kernel_of_a_family_that_is_not_added_says_how_to_add_it():
    with pytest.raises(TiletuneError, match=r"unknown family 'mine'.*add_family"):
        config_from_key('{"family": "mine"}')
