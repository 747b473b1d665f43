"""Which problems go to `mma`, and that the kernels for 4-bit weights build for each target."""

from dataclasses import replace

import pytest

from tiletune import Problem, TiletuneError, rule
from tiletune.codegen import nvcc, nvrtc
from tiletune.codegen.render import render
from tiletune.space.families import FAMILIES, legal_spaces
from tiletune.space.ranking import rank
from tiletune.space.rules import broken_rules
from tiletune.space.target import TARGETS
from tiletune.space.user.overrides import UserSpace
from tiletune.space.workload import traffic_bytes

PLAIN = Problem.gemm(16, 256, 256, dtype="f16")
DECODE = Problem.gemm(1, 6144, 4096, weight_format="int4g128")
GPT_OSS = Problem.moe(16, 2880, 2880, 32, 4, activation="swiglu_oai", weight_format="mxfp4")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm80", "sm86", "sm89", "sm120"])
def test_it_takes_what_no_other_family_serves(arch):
    target, layer = TARGETS[arch], Problem.moe(16, 2048, 768, 128, 8)
    for problem in (DECODE, GPT_OSS, layer):
        (space,) = legal_spaces(problem, target)
        assert space.family.name == "mma"
        assert max(kernel.smem_bytes for kernel in space.kernels) <= target.smem_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "family"),
    [
        *[(arch, "mma") for arch in ("sm80", "sm86", "sm89")],
        *[("sm75", "cutlass2x"), ("sm90", "wgmma"), ("sm100", "cutlass3x"), ("sm120", "cutlass2x")],
    ],
)
def test_it_is_the_default_for_16_bit_products_below_hopper(arch, family):
    for problem in (PLAIN, Problem.experts(64, 256, 256, 8, dtype="f16")):
        assert [space.family.name for space in legal_spaces(problem, TARGETS[arch])] == [family]


@pytest.mark.slow
def test_cutlass_keeps_what_it_alone_serves_or_is_asked_for():
    def family(problem=PLAIN, **options):
        (space,) = legal_spaces(problem, TARGETS["sm80"], **options)
        return space.family.name

    for changes in ({"layout": "rr"}, {"k": 260}, {"dtype": "f64"}):
        assert family(replace(PLAIN, **changes)) == "cutlass2x"
    assert family(narrowed={"op_class": ("tensorop",)}) == "cutlass2x"
    wide_warps = rule(lambda config, target: "too narrow" if config.warp_n < 32 else None)
    assert family(user=UserSpace.of_rules([wide_warps])) == "cutlass2x"
    assert family(DECODE, user=UserSpace.of_rules([wide_warps])) == "mma"


@pytest.mark.slow
def test_a_rule_for_cutlass_is_not_held_against_it():
    @rule
    def nothing_pleases(config, target):
        return f"stream_k is {config.stream_k}"

    user = UserSpace.of_rules([nothing_pleases])
    with pytest.raises(TiletuneError, match="cutlass2x nothing_pleases removed"):
        legal_spaces(PLAIN, TARGETS["sm80"], user=user)
    for problem, named in ((PLAIN, ["mma"]), (DECODE, [])):
        with pytest.raises(TiletuneError, match="reads stream_k, which mma does not have"):
            legal_spaces(problem, TARGETS["sm80"], named, user=user)


@pytest.mark.slow
def test_hopper_has_its_own_kernels_but_for_mxfp4_with_f16():
    problems = (DECODE, GPT_OSS, replace(GPT_OSS, dtype="f16"))
    families = [legal_spaces(each, TARGETS["sm90"])[0].family.name for each in problems]
    assert families == ["wgmma", "moe", "mma"]


@pytest.mark.slow
def test_on_hopper_it_competes_for_4_bit_weights_at_few_tokens():
    def families(problem, *named):
        return [space.family.name for space in legal_spaces(problem, TARGETS["sm90"], named)]

    assert families(DECODE) == ["wgmma", "mma"]
    assert families(DECODE, "wgmma") == families(replace(DECODE, m=17)) == ["wgmma"]
    assert families(replace(DECODE, weight_format=None)) == ["wgmma"]

    @rule
    def one_consumer(config, target):
        return None if config.consumers == 1 else "several consumers"

    (space,) = legal_spaces(DECODE, TARGETS["sm90"], user=UserSpace.of_rules([one_consumer]))
    assert {kernel.consumers for kernel in space.kernels} == {1}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"k": 2880}, "k is 2,880, which int4g128's groups of 128 do not divide"),
        ({"dtype": "e4m3"}, "dtype with int4g128 weights"),
        ({"layout": "rr"}, "layout with int4g128 weights"),
        ({"batch": 2}, "a single gemm"),
        ({"weight_format": "nf4"}, "mxfp4"),
    ],
)
def test_an_impossible_problem_is_refused_with_its_cause(options, cause):
    with pytest.raises(TiletuneError, match=cause):
        Problem.gemm(**{"m": 1, "n": 64, "k": 256, "weight_format": "int4g128", **options})


@pytest.mark.slow
def test_a_problem_without_a_kernel_names_the_rule():
    with pytest.raises(TiletuneError, match="n is 100; with 4-bit weights"):
        legal_spaces(Problem.gemm(1, 100, 256, weight_format="mxfp4"), TARGETS["sm80"])
    with pytest.raises(TiletuneError, match="needs sm80 or later"):
        legal_spaces(Problem.gemm(1, 64, 256, dtype="f16", weight_format="mxfp4"), TARGETS["sm75"])


def test_traffic_counts_half_a_byte_for_a_weight_and_its_share_of_a_scale():
    assert traffic_bytes(DECODE) == 6144 * 4096 * (1 / 2 + 2 / 128) + 2 * (6144 + 4096)


@pytest.mark.compiler
@pytest.mark.parametrize("arch", ["sm80", "sm86", "sm89", "sm90"])
def test_the_models_favourites_build_without_spills(arch):
    target, prefill = TARGETS[arch], Problem.gemm(1024, 6144, 4096, weight_format="uint4g64")
    for problem in (DECODE, prefill, GPT_OSS, Problem.experts(8192, 1536, 2048, 16)):
        spaces = legal_spaces(problem, target, [] if arch == "sm90" else ["mma"])
        config = rank(spaces, target.typical, 1)[0].config
        assert config.tile_n <= 16 or problem.m > 16
        source = render(FAMILIES[config.family], [config])
        compiled = nvrtc.compile_cubin(source, nvrtc.flags(target.capability))
        assert compiled.binary, compiled.log
        assert "serialized" not in compiled.log
        assert nvcc.resources(compiled.log, config.kernel_name)[1] == 0


@pytest.mark.compiler
@pytest.mark.parametrize(("tile_n", "legal"), [(192, True), (200, False)])
def test_three_consumers_have_registers_for_an_instruction_with_its_codes(tile_n, legal):
    keys = {"weight_format": "int4g128", "tile": f"192x{tile_n}x64", "consumers": 3}
    family = FAMILIES["wgmma"]
    config, target = family.parse(keys)
    assert (not broken_rules(family.rules, config, target, DECODE)) == legal
    compiled = nvrtc.compile_cubin(render(family, [config]), nvrtc.flags(90))
    assert bool(compiled.binary) == legal
    assert legal or "Insufficient registers" in nvcc.diagnostic(compiled.log)  # it ends no run
