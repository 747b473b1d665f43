"""Users' spaces: the file, the constraint language, and their effect on the enumeration."""

import json
import operator
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiletune import Problem, TiletuneError
from tiletune.space.families import legal_spaces
from tiletune.space.ranking import rank
from tiletune.space.space_file import parse_space, read_space
from tiletune.space.target import TARGETS
from tiletune.space.user.constraints import parse_constraint

EXAMPLES = Path(__file__).parents[2] / "examples"
PROBLEM = Problem.gemm(16, 4096, 4096)
SMALL = "[axes]\ntile_m = [64]\ntile_k = 64\nstages = [3, 4]\n"
KINDS = {"a": int, "b": int, "on": bool, "word": str}


def space_of(text, problem=PROBLEM, arch="sm80", families=("cutlass2x",)):
    (space,) = legal_spaces(problem, TARGETS[arch], families, user=parse_space(text))
    return space


def test_constraints_remove_exactly_what_they_say():
    every = space_of(SMALL).kernels
    space = space_of(f'constraints = ["tile_m * tile_n <= 4096", "warps != 2"]\n{SMALL}')
    kept = [c for c in every if c.tile_m * c.tile_n <= 4096 and c.warps != 2]
    assert 0 < len(kept) < len(every)
    assert list(space.kernels) == kept
    assert "tile_n = 128" in space.pruning.examples["tile_m * tile_n <= 4096"]


def test_axes_are_replaced_and_extended():
    space = space_of(f"{SMALL}[extend]\nstages = [7, 4]\ntile_m = [32]")
    assert space.axes["stages"] == (3, 4, 7)
    assert {(c.tile_m, c.tile_n, c.stages) for c in space.kernels} >= {(32, 64, 7), (64, 64, 3)}


def test_constraints_hold_for_launches_and_see_the_problem():
    space = space_of(f'constraints = ["split_k >= k // 2048", "swizzle <= 2"]\n{SMALL}')
    assert len(space.kernels) == len(space_of(SMALL).kernels)
    ranked = [candidate.config for candidate in rank([space], TARGETS["sm80"].typical)]
    assert all(c.split_k >= 2 and c.swizzle <= 2 for c in ranked + space.launches(ranked[0]))


def test_an_alignment_beyond_the_problems_is_removed():
    space = space_of(f"{SMALL}[extend]\nalign_a = [8]", Problem.gemm(64, 64, 68))
    assert {config.align_a for config in space.kernels} == {4}


def test_the_names_in_a_space_choose_its_family():
    def family(line, arch):
        return space_of(f"{line}\n{SMALL}", arch=arch, families=()).family.name

    assert family("", "sm90") == "wgmma"
    assert family('constraints = ["warp_m < 64"]', "sm90") != "wgmma"
    for line in ("", "extend.warps_k = [8]", 'constraints = ["smem_bytes < 65536"]'):
        assert family(line, "sm80") == "mma"
    for constraint in ("warp_n < 64", "warps == 4", "not stream_k"):
        assert family(f'constraints = ["{constraint}"]', "sm80") == "cutlass2x"
    assert family("extend.swizzle = [16]", "sm80") == "cutlass2x"
    with pytest.raises(TiletuneError, match="cutlass2x has no pingpong"):
        legal_spaces(
            PROBLEM, TARGETS["sm90"], ["cutlass2x"], user=parse_space("axes.pingpong=true")
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("colour = 1", "unknown key 'colour'; use one of family, constraints, axes, extend"),
        ("family = 'x'", "unknown family 'x'"),
        ("[axes", "TOML is malformed"),
        ("axes = 1", "must be a table"),
        ("axes.tile = [1]", "unknown axis 'tile'; use one of .*tile_m"),
        ("axes.tile_m = []", "tile_m has 0 values"),
        ("axes.tile_m = [0]", "tile_m is '0'; it must be a whole number from 1"),
        ("axes.tile_m = [1.5]", "tile_m must list whole numbers"),
        ("axes.tile_m = ['64']", "write it as 64"),
        ("axes.exchange = [1]", "write it as true"),
        ("axes.op_class = ['x>; //']", "use one of tensorop, simt, wmma"),
        ("axes.arch_tag = ['sm80 x']", "unknown architecture"),
        ("axes.op_class = ['simt', 'wmma']", "one value"),
        ("axes.pingpong = true\naxes.warp_m = 64", "wgmma has no warp_m"),
        ("[axes]\nconstraints = []", "move it above"),
        ("constraints = 'm > 1'", "list of strings"),
        ("constraints = ['tile > 1']", "unknown name 'tile'; use one of .*tile_m"),
        ("constraints = ['tile_m']", "tile_m is a number; it must be true or false"),
        ("constraints = ['op_class == 1']", "must be a quoted word"),
        ("constraints = ['tile_m = 1']", "malformed"),
        ("constraints = ['9 ** 9 ** 9 > 1']", "something other than"),
        ("constraints = ['tile_m.real > 1']", "something other than"),
        ("constraints = ['print(1, 2)']", "something other than"),
        ("constraints = ['false']", "false removed"),
        (f"constraints = ['{'-' * 99}1 > 0']", "nested more than"),
        (f"constraints = ['{'1 + ' * 200}1 > 0']", "over 500 characters"),
        (f"constraints = {['true'] * 65}", "64 at most"),
        (f"axes.tile_m = {'[' * 5000}", "nested too deeply"),
        ("".join(f"axes.tile_{s} = {list(range(1, 65))}\n" for s in "mnk"), "the limit is"),
    ],
    ids=lambda value: value[:24],
)
def test_errors_name_the_key_and_what_is_allowed(text, message):
    with pytest.raises(TiletuneError, match=message):
        space_of(text)


def test_unreadable_files_are_refused(tmp_path):
    path = tmp_path / "space.toml"
    with pytest.raises(TiletuneError, match="cannot read"):
        read_space(path)
    for data, message in ((b"\xff", "not UTF-8"), (b"#" * 70_000, "over 65,536 bytes")):
        path.write_bytes(data)
        with pytest.raises(TiletuneError, match=message):
            read_space(path)


OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
# Each is a text and its value, for a = 6 and b = -4.
SUMS = st.recursive(
    st.sampled_from([("a", 6), ("b", -4)]) | st.integers(0, 999).map(lambda n: (str(n), n)),
    lambda sums: st.builds(
        lambda x, sign, y: (f"({x[0]} {sign} {y[0]})", OPERATORS[sign](x[1], y[1])),
        sums,
        st.sampled_from(list(OPERATORS)),
        sums,
    ),
    max_leaves=12,
)


@given(SUMS, SUMS)
def test_arithmetic_means_what_it_says(x, y):
    def holds(text):
        return parse_constraint(text, KINDS).holds({"a": 6, "b": -4})

    assert holds(f"{x[0]} <= {y[0]}") == (x[1] <= y[1])
    assert holds(f"max({x[0]}, {y[0]}) not in [0, a]") == (max(x[1], y[1]) not in (0, 6))
    assert holds(f"{x[0]} % {y[0]} == 0") == (y[1] != 0 and x[1] % y[1] == 0)


TOKENS = [*KINDS, *"()[],+-*/%<>.", "==", "and", "not", "in", "min", "0", "1e999", "'x'", "\0"]


@given(st.lists(st.sampled_from(TOKENS), max_size=9).map(" ".join) | st.text())
def test_any_text_is_a_constraint_or_an_error(text):
    try:
        constraint = parse_constraint(text, KINDS)
    except TiletuneError as error:
        assert str(error).startswith("constraint ")
    else:
        assert constraint.holds({"a": 0, "b": 1, "on": True, "word": "x"}) in (True, False)


JSON = st.recursive(st.integers(-1, 300) | st.booleans() | st.text(max_size=3), st.lists)


@given(st.sampled_from(["axes.stages", "extend.exchange", "axes.arch_tag", "axes", "family"]), JSON)
def test_any_value_is_typed_or_refused(key, value):
    try:
        space = parse_space(f"{key} = {json.dumps(value)}")
    except TiletuneError as error:
        assert any(word in str(error) for word in (key.split(".")[-1], "TOML", "architecture"))
    else:
        assert all(type(each) is int for each in space.axes.get("stages", ()))
        assert all(type(each) is bool for each in space.extra.get("exchange", ()))


@pytest.mark.slow
def test_the_example_works(tune):
    done = tune("space", "--arch", "sm90", "--space", EXAMPLES / "small_tiles.toml", "--json")
    counted = json.loads(done.stdout)
    assert counted["family"] == "cutlass2x"
    assert min(counted["legal"], counted["removed"]["tile_m * tile_n <= 8192"]) > 100
