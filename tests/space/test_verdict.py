"""`tune check`: keys, batches and fixes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from tiletune import TiletuneError
from tiletune.cli.check import check
from tiletune.space.verdict import check_keys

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
    found = {key: found[key] for key in ("legal", "reasons", "fix")}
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


@pytest.mark.parametrize(
    ("words", "changed"),
    [
        ("api=3x schedule=cooperative tile=64x128x64", {"tile"}),
        ("api=3x schedule=KernelTmaWarpSpecializedCooperative tile=192x128x64", {"tile"}),
        ("api=3x arch=sm100 schedule=2sm tile=64x128x64", {"tile", "cluster"}),
        ("instruction=16x8x16 tile=128x128x16 warp=64x64x16", {"tile", "warp"}),
        ("dtype=f32 instruction=16x8x16 stages=4", {"instruction"}),
    ],
)
def test_a_fix_keeps_what_was_chosen_on_purpose(words, changed):
    assert answer(*words.split())["fix"].keys() == changed


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("schedule=cutlass::gemm::KernelTmaWarpSpecializedPingpong", None),
        ("schedule=KernelPtrArrayTmaWarpSpecializedCooperative", None),
        ("schedule=KernelCpAsyncWarpSpecializedCooperative tile_scheduler=StreamKScheduler", None),
        (
            "schedule=cooperative epilogue=TmaWarpSpecialized",
            {"epilogue": "TmaWarpSpecializedCooperative"},
        ),
        ("epilogue=TmaWarpSpecializedCooperative carveout=0", {"carveout": "auto"}),
        ("epilogue=EpilogueScheduleAuto carveout=0", None),
        (
            "schedule=KernelTmaWarpSpecializedPingpongFP8FastAccum",
            {"schedule": "KernelTmaWarpSpecializedPingpong"},
        ),
    ],
)
def test_cutlass_names_for_schedules_are_keys(words, fix):
    found = answer("api=3x", *words.split())
    assert found["legal"] == (fix is None)
    assert (fix or {}).items() <= (found["fix"] or {}).items()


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
        ({"nbuf": 5}, "stages"),
        ({"smem_stages": 50}, "stages"),
        ({"BM": 512}, "tile"),
        ({"geometry": [256, 256, 64]}, "tile"),
        ({"ElementInputA": "cutlass::half_t"}, "dtype"),
        ({"inputs": "float64"}, "dtype"),
        ({"alignment": 1}, "align_a"),
        ({"device": "sm_75"}, "arch"),
        ({"size_m": 1001}, "m"),
        ({"config": {"stages": 50}}, "stages"),
        ({"api": "3x", "schedule_type": "x"}, "schedule"),
        ({"family": "wgmma", "ring_stages": 50}, "stages"),
    ],
)
def test_a_batch_judges_no_default_in_place_of_a_misnamed_key(line, meant):
    done = run("--batch", "-", "--json", text=json.dumps(line))
    (reason,) = json.loads(done.stdout)["reasons"]
    assert reason["rule"] == "input_is_readable"
    assert meant in reason["message"].partition("stand for ")[2].replace(",", "").split()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"tile": "256x128x64", "num_stages": 5}, {"tile": "256x128x64", "stages": 5}),
        ({"ThreadblockShape": [128, 128, 48]}, {"tile": "128x128x48"}),
        ({"BLOCK_M": 1024, "AlignmentA": 1}, {"tile_m": 1024, "align_a": 1}),
        ({"K": 1001}, {"k": 1001}),
    ],
)
def test_a_batch_reads_the_usual_other_names_of_a_key(theirs, ours):
    found, expected = (answer("--batch", "-", text=json.dumps(line)) for line in (theirs, ours))
    assert found["reasons"] == expected["reasons"] != []
    assert answer("--batch", "-", text=json.dumps(theirs | found["fix"]))["legal"]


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
        (["family=x"], "wgmma, moe, cutlass3x, cutlass2x"),
        (["absent.cu"], "cannot read absent.cu"),
        (["--batch", "absent"], "cannot read absent"),
        (['{"a":' + "[" * 100_000], "JSON is malformed"),
        (["std::vector<int>"], "has no device::Gemm"),
        ([f"{SIMT_FLOATS}, complex<float>"], "never closed"),
        ([f"{SIMT_FLOATS}, Sum>"], "'Sum'. If that is an alias"),
        ([f"using A = B; using B = A; {SIMT_FLOATS}, A>"], "dtype_acc is"),
        ([f"{SIMT_FLOATS}, {'A<' * 99}{'>' * 100}"], "dtype_acc is"),
    ],
)
def test_bad_input_is_explained(words, message):
    error = run(*words).exception
    assert isinstance(error, TiletuneError)
    assert message in str(error)


def test_an_oversized_file_is_refused(tmp_path):
    (tmp_path / "big.cu").write_bytes(b" " * (65 << 20))
    assert "over 64 MiB" in str(run(tmp_path / "big.cu").exception)


def test_checking_loads_no_tuning_machinery():
    code = "import sys, tiletune.cli.check, tiletune.space.verdict; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tiletune.space.check.fixes" in loaded
    assert not {"optuna", "pandas", "jinja2", "cuda"} & set(loaded)


@pytest.mark.parametrize("line", [{"stags": 30}, {"config": "stages=30"}, {"A": "f64:row"}])
def test_a_misspelt_or_quoted_key_is_not_replaced_by_its_default(line):
    with pytest.raises(TiletuneError, match="may stand for"):
        check_keys(line, ignore_unknown=True)
