"""`tune check`: keys, batches, pasted C++ and the compiler's errors."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from samples import awkward_problems, sample_configs
from typer.testing import CliRunner

from tiletune import TiletuneError
from tiletune.cli.check import check
from tiletune.codegen.render import render
from tiletune.space.families import FAMILIES, parse_config
from tiletune.space.families.cutlass2x.pasted import read_pasted
from tiletune.space.target import TARGETS

EXAMPLES = Path(__file__).parents[2] / "examples/check"
GROUPED, TAGGED = EXAMPLES / "grouped_simt.cu", EXAMPLES / "sm90_tag.cu"
SIMT_FLOATS = "device::Gemm<float, RowMajor, float, RowMajor, float, RowMajor"


def run(*words, text=None):
    app = typer.Typer()
    app.command()(check)
    return CliRunner().invoke(app, list(map(str, words)), input=text)


def answer(*words, text=None):
    done = run(*words, "--json", text=text)
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("{"))
    found = json.loads(line)
    assert done.exit_code == (0 if found["legal"] else 1)
    return found


def test_simt_with_a_tensor_core_instruction():
    reason = {"rule": "instruction_exists", "message": "SIMT needs instruction 1x1x1, not 8x8x4"}
    expected = {"legal": False, "reasons": [reason], "fix": {"instruction": "1x1x1"}}
    words = (
        "problem=grouped dtype=f64 op_class=simt arch=sm80 tile=32x32x16 warp=16x16x16 "
        "instruction=8x8x4 stages=4 layout_a=col layout_b=col layout_c=col"
    )
    assert answer(*words.split()) == answer(GROUPED) == expected
    assert answer(GROUPED, "instruction=1x1x1") == {"legal": True, "reasons": [], "fix": None}


def test_the_sm90_tag_has_no_default_operator():
    found = answer(TAGGED)
    assert "default math operator is undefined" in found["reasons"][0]["message"]
    assert found["fix"] == {"operator": "OpMultiplyAdd"}
    assert answer(TAGGED, "arch=sm80")["legal"]
    spelled = TAGGED.read_text().replace("*/2>", "*/2, 8, 8, false, cutlass::arch::OpMultiplyAdd>")
    assert answer("-", text=spelled)["legal"]


def test_wmma_has_its_own_instructions_and_stages():
    words = ("op_class=wmma", "dtype=f16", "tile=128x128x32", "warp=64x64x32")
    assert answer(*words)["legal"]
    found = answer(*words, "instruction=16x8x16", "stages=3")
    assert len(found["reasons"]) == 2
    assert found["fix"] == {"instruction": "16x16x16", "stages": 2}


def test_the_printed_fix_can_be_appended_to_the_command():
    words = ["tile=256x256x48", "stream_k=true", "problem=grouped"]
    fix = run(*words).stdout.partition("fix: ")[2].split()
    assert "stream_k=false" in fix
    assert run(*words, *fix).stdout == "legal\n"


def test_a_batch_pairs_lines_and_ignores_unknown_keys():
    lines = ['{"colour": 1}', '{"stages": 40}', "[1]", '{"api": "3x", "tile": [64, 16, 64]}']
    done = run("--batch", "-", "--json", text="\n".join(lines))
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert [each["legal"] for each in answers] == [True, False, False, True]
    assert "the first is line 3: the JSON is no object" in str(done.exception)
    assert run("--batch", "-", text=lines[0]).exit_code == 0
    assert run("--batch", "-", text=lines[1]).exit_code == 1


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ({"tile": "256x128x64", "num_stages": 5}, "stages"),
        ({"nbuf": 5}, "stages"),
        ({"Stages": 50}, "stages"),
        ({"BLOCK_M": 512}, "tile"),
        ({"geometry": [256, 256, 64]}, "tile"),
        ({"ElementA": "cutlass::half_t"}, "dtype"),
        ({"inputs": "float64"}, "dtype"),
        ({"alignment": 1}, "align_a"),
        ({"device": "sm_75"}, "arch"),
        ({"M": 1001}, "m"),
        ({"config": {"stages": 50}}, "stages"),
        ({"api": "3x", "kernel_schedule": "x"}, "schedule"),
        ({"family": "wgmma", "num_stages": 50}, "stages"),
    ],
)
def test_a_batch_judges_no_default_in_place_of_a_misnamed_key(line, meant):
    done = run("--batch", "-", "--json", text=json.dumps(line))
    (reason,) = json.loads(done.stdout)["reasons"]
    assert reason["rule"] == "input_is_readable"
    assert meant in reason["message"].partition("stand for ")[2].replace(",", "").split()


def test_a_batch_may_carry_labels_and_repeat_a_key_under_another_name():
    line = {"id": 5, "time_us": 8, "note": "row", "stages": 3, "num_stages": 3}
    assert answer("--batch", "-", text=json.dumps(line))["legal"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to check"),
        (["colour=red"], "unknown key 'colour'"),
        (["tile"], "no KEY=VALUE"),
        (["api=4x"], "use one of 2x, 3x"),
        (["family=x"], "wgmma, cutlass3x, cutlass2x"),
        (["absent.cu"], "cannot read absent.cu"),
        (["--batch", "absent"], "cannot read absent"),
        (['{"a":' + "[" * 100_000], "JSON is malformed"),
        (["std::vector<int>"], "has no device::Gemm"),
        ([f"{SIMT_FLOATS}, complex<float>"], "never closed"),
        ([f"{SIMT_FLOATS}, Sum>"], "'Sum'. If that is an alias"),
        ([f"using A = B; using B = A; {SIMT_FLOATS}, A>"], "defined through itself"),
        ([f"{SIMT_FLOATS}, {'A<' * 99}{'>' * 100}"], "nested more than"),
    ],
)
def test_bad_input_is_explained(words, message):
    error = run(*words).exception
    assert isinstance(error, TiletuneError)
    assert message in str(error)


def test_an_oversized_file_is_refused(tmp_path):
    (tmp_path / "big.cu").write_bytes(b" " * (5 << 20))
    assert "over 4 MiB" in str(run(tmp_path / "big.cu").exception)


def test_constants_typedefs_and_defaults_are_followed():
    (found,), _ = read_pasted(f"""
        #define DEPTH 8
        static int const kSide = 2 * (30 + 2);
        typedef cutlass::gemm::GemmShape<kSide, 128, DEPTH> Block;
        using Warp = GemmShape<Block::kM / 2, Block::kN / sizeof(half_t), Block::kK>;
        // using Warp = GemmShape<1, 1, 1>;
        using G = {SIMT_FLOATS}, float, OpClassSimt, Sm75, Block, Warp>;
    """)
    assert (found["tile"], found["warp"], found["instruction"]) == ("64x128x8", "32x64x8", "1x1x1")


def test_what_is_emitted_reads_back():
    family, count = FAMILIES["cutlass2x"], 0
    for problem in list(awkward_problems())[::6]:
        for config in sample_configs(family, problem, TARGETS["sm80"], 2):
            (found,), _ = read_pasted(render(family, [config]))
            plain = {"exchange": False, "layout_c": "col" if config.transposed else "row"}
            assert parse_config(found)[0].kernel_name == config.changed(plain).kernel_name
            count += 1
    assert count > 15


@given(st.data())
def test_damaged_source_is_read_or_refused(data):
    text = data.draw(st.sampled_from([GROUPED, TAGGED])).read_text()
    start = data.draw(st.integers(0, len(text)))
    filler = data.draw(st.text("<>(),;:=/*0A \n", max_size=4))
    done = run("-", text=text[:start] + filler + text[start + data.draw(st.integers(0, 30)) :])
    assert isinstance(done.exception, TiletuneError) or "legal" in done.stdout


@pytest.mark.compiler
@pytest.mark.parametrize("source", [GROUPED, TAGGED], ids=["grouped", "tagged"])
def test_the_compilers_error_gets_the_same_answer_as_the_source(source):
    from tiletune.codegen.nvcc import compile_library
    from tiletune.codegen.toolchain import find_toolchain
    from tiletune.system.processes import ProcessGroup

    compiled = compile_library(find_toolchain(90), source.read_text(), 90, ProcessGroup())
    assert compiled.binary is None
    assert (
        answer("-", text=compiled.log) == answer("-", source, text=compiled.log) == answer(source)
    )


def test_checking_loads_no_tuning_machinery():
    code = "import sys, tiletune.cli.check, tiletune.space.check.verdict; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tiletune.space.check.fixes" in loaded
    assert not {"optuna", "pandas", "jinja2", "cuda"} & set(loaded)
