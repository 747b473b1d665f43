"""The contract of every family on a CPU, and the enumeration that they share."""

import itertools
import json
import math

import pytest
from samples import awkward_layers, awkward_problems, mma_problems, sample_configs

from tiletune import Problem, TiletuneError
from tiletune.codegen.render import render
from tiletune.space.enumeration import enumerate_space
from tiletune.space.families import FAMILIES, config_from_key, legal_spaces, parse_config
from tiletune.space.ranking import rank
from tiletune.space.rules import broken_rules, problem_rule
from tiletune.space.target import TARGETS, find_target
from tiletune.space.user.overrides import UserSpace

SM80, SM90 = TARGETS["sm80"], TARGETS["sm90"]


def served_problem(family, m, n, k):
    return Problem.gemm(m, n, k) if "gemm" in family.kinds else Problem.moe(m, k, n, 8, 2)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.slow
def test_sampled_rows_are_legal_named_costed_and_rendered(family):
    sampled = 0
    for problem in [*list(awkward_problems())[::3], *awkward_layers(), *mma_problems()]:
        for config in sample_configs(family, problem, SM90, 6 if problem.kind == "moe" else 3):
            sampled += 1
            assert not broken_rules(family.rules, config, SM90, problem.row_major)
            assert config_from_key(config.key) == config
            assert parse_config(json.loads(config.key))[0] == config
            assert 0 < family.predict_us(config, problem.row_major, SM90.typical) < math.inf
            assert config.kernel_name.isidentifier()
            assert config.kernel_name in render(family, [config])
    assert sampled > 20


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_launch_axes_never_change_the_source(family):
    space = enumerate_space(family, served_problem(family, 4096, 4096, 4096), SM90)
    launches = space.launches(space.kernels[-1])
    assert len({config.key for config in launches}) > 3
    assert len({render(family, [config]) for config in launches}) == 1


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_pruning_finds_what_trying_every_row_finds(family):
    problem = served_problem(family, 100, 264, 520)
    narrowed = {"tile_m": (64, 128), "tile_n": (16, 128), "stages": (2, 4), "warp_k": (32,)}
    space = enumerate_space(family, problem, SM90, narrowed)
    launch = family.config_type.names("launch")
    axes = {name: values[:1] if name in launch else values for name, values in space.axes.items()}
    every = [
        family.config_type(**family.given(problem), **dict(zip(axes, row, strict=True)))
        for row in itertools.product(*axes.values())
    ]
    legal = [config for config in every if not broken_rules(family.rules, config, SM90, problem)]
    assert 0 < len(legal) < len(every) == space.total
    assert set(space.kernels) == set(legal)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mma", "cutlass2x"])
def test_bf16_on_sm80_has_thousands_of_kernels(family):
    for problem in (Problem.gemm(16, 4096, 4096), Problem.experts(128, 1536, 2048, 128)):
        (space,) = legal_spaces(problem, SM80, [family])
        assert len(space.kernels) > (1000 if family == "mma" else 2000)
        assert {config.exchange for config in space.kernels} == {False, True}


@pytest.mark.parametrize("arch", ["sm80", "sm86", "sm90", "sm120"])
@pytest.mark.slow
def test_every_awkward_problem_has_a_kernel(arch):
    for problem in list(awkward_problems())[::4]:
        if arch == "sm90" or not (problem.scales or (problem.side and "16" in problem.dtype)):
            assert legal_spaces(problem, TARGETS[arch])[0].kernels


@pytest.mark.slow
def test_a_stand_in_has_the_kernels_of_its_problem():
    family, narrowed = FAMILIES["wgmma"], {"tile_m": (64,), "tile_n": (64,), "cluster_n": (1,)}
    own = UserSpace.of_rules([problem_rule(lambda config, problem: None)])  # so none stands in
    for problem in awkward_problems():
        shared, alone = (enumerate_space(family, problem, SM90, narrowed, u) for u in (None, own))
        assert (shared.kernels, shared.pruning) == (alone.kernels, alone.pruning)


def test_sizes_share_their_kernels_unless_m_decides_an_alignment():
    def kernels(m, layout):
        problem = Problem.gemm(m, 512, 512, layout=layout)
        space = enumerate_space(FAMILIES["wgmma"], problem, SM90, {"tile_n": (64,)})
        assert space.problem == problem
        return space.kernels

    assert kernels(7, "rc") is kernels(256, "rc")
    assert kernels(256, "cr") and not kernels(7, "cr")


@pytest.mark.slow
def test_what_wgmma_cannot_serve_goes_to_cutlass():
    def family(problem):
        return legal_spaces(problem, SM90)[0].family.name

    assert family(Problem.gemm(3, 333, 1096)) == "wgmma"
    assert family(Problem.gemm(3, 333, 1095)) == "cutlass2x"
    assert family(Problem.gemm(64, 64, 64, dtype="tf32")) == "cutlass3x"
    assert family(Problem.grouped([(8, 8, 8), (16, 16, 16)])) == "cutlass3x"
    assert family(Problem.grouped([(8, 8, 8), (16, 16, 15)])) == "cutlass2x"


def test_an_empty_space_names_the_rules_that_emptied_it():
    with pytest.raises(TiletuneError, match=r"instruction_exists removed [\d,]+: .*needs sm80"):
        legal_spaces(Problem.gemm(64, 64, 64), TARGETS["sm75"])


@pytest.mark.parametrize("target", [SM80, SM90], ids=["sm80", "sm90"])
@pytest.mark.slow
def test_the_cost_model_fits_tiles_to_the_problem(target):
    def favourite(m):
        spaces = legal_spaces(Problem.gemm(m, 8192, 4096), target)
        return rank(spaces, target.typical)[0].config.output_tile

    # wgmma loads no row beyond the edge, and its taller tiles often win.
    assert favourite(8)[0] <= (64 if target is SM90 else 32)
    assert math.prod(favourite(8192)) >= 128 * 128


@pytest.mark.parametrize("name", ["sm90", "sm_90", "Sm90", "sm90a", "SM_90A"])
def test_architectures_are_found_by_their_usual_spellings(name):
    assert find_target(name) is SM90


@pytest.mark.parametrize(
    "change",
    [{"op_class": "simt; exit"}, {"stages": 2.5}, {"colour": 1}, {"family": "x"}, {"stages": [2]}],
)
def test_a_damaged_key_never_reaches_a_template(change):
    key = json.dumps(json.loads(parse_config({})[0].key) | change)
    for damaged in (key, key[:-1], "[]", "{}"):
        with pytest.raises(TiletuneError):
            config_from_key(damaged)


def test_an_operator_class_is_never_ignored():
    def spaces(op_class):
        return legal_spaces(
            Problem.gemm(64, 64, 64), SM90, ["cutlass3x"], {"op_class": (op_class,)}
        )

    assert spaces("tensorop")
    with pytest.raises(TiletuneError, match="cutlass3x has no op_class simt"):
        spaces("simt")


@pytest.mark.slow
def test_the_rule_that_the_problem_breaks_is_named_first():
    with pytest.raises(TiletuneError) as refusal:
        legal_spaces(Problem.moe(16, 255, 256, 4, 2), SM90)
    assert "the hidden size is 255" in str(refusal.value).splitlines()[1]


def test_a_layers_keys_need_no_family():
    assert parse_config({"problem": "moe"})[0].family == "moe"
