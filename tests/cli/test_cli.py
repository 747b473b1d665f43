import csv
import io
import json
import os
import pty
import subprocess
import sys

import pytest
from synthetic import run_synthetic

import tiletune
from tiletune import Problem
from tiletune.cli.options import make_problems


@pytest.mark.compiler
def test_a_terminal_gets_a_live_display(tmp_path):
    ours, theirs = pty.openpty()
    words = ["run", "--problem", "gemm", "--arch", "sm90", "--shape", "8x64x64"]
    variables = {"CUDA_VISIBLE_DEVICES": "", "TERM": "xterm", "TILETUNE_CACHE": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-m", "tiletune", *words],
        stdout=subprocess.DEVNULL,
        stderr=theirs,
        cwd=tmp_path,
        env=os.environ | variables,
    ) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # noqa: PTH123
            while chunk := terminal.read(4096):  # the end of a terminal is an error
                shown += chunk
    assert process.returncode == 0
    assert b"builds" in shown
    assert b"\x1b[2K" in shown, "lines are redrawn in place"


@pytest.mark.compiler
def test_the_python_interface_without_a_gpu(tmp_path):
    script = (
        "import tiletune\n"
        "result = tiletune.tune([tiletune.Problem.gemm(8, 64, 64)], arch='sm90')\n"
        "print(result.measured, len(result.best), len(result.trials), result.out)"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert printed.split() == [b"False", b"1", b"0", b"tune-out/gemm-sm90"]


@pytest.mark.parametrize(
    ("words", "variables", "complaint"),
    [
        ("run --problem gemm --shape 12x34", {}, "'12x34' is malformed; write it as MxNxK"),
        ("run --problem gemm --shape 1x-2x3", {}, "malformed"),
        ("run --problem gemm --shape 0x8x8", {}, "m is 0"),
        ("run --problem gemm --dtype int3", {}, "unknown dtype 'int3'; use one of f16"),
        ("run --problem gemm --arch sm42", {}, "unknown architecture 'sm42'; use one of sm70"),
        ("run --problem conv", {}, "unknown problem 'conv'"),
        ("run --problem gemm --family best", {}, "unknown family 'best'"),
        ("run --problem gemm --trials 0", {}, "trials is 0"),
        ("run --problem gemm --time soon", {}, "write seconds"),
        ("run --problem gemm --fill upper", {}, "fill applies to trmm"),
        ("run --problem grouped --shape 8x8x8", {}, "add --groups N"),
        ("run --problem gemm --require-gpu", {}, "a GPU is required"),
        (
            "run --problem trmm --arch sm80 --dtype bf16",
            {},
            "triangle_is_masked_by_element removed",
        ),
        ("run --problem gemm", {"TILETUNE_NVCC": "/no/nvcc"}, "no working nvcc"),
        ("run --problem gemm", {"CXX": "no-such-c++"}, "install g++"),
        ("run --problem gemm", {"CUTLASS_PATH": "/no/cutlass"}, "has no include/cutlass"),
        ("run --problem gemm", {"TILETUNE_CACHE": "/dev/null/x"}, "set TILETUNE_CACHE"),
        ("run --problem gemm --out /dev/null/x", {}, "use another --out"),
        ("emit tile=128", {}, "write it as MxNxK"),
        ("emit stages=0", {}, "stages is '0'"),
        ("emit colour=red", {}, "unknown key 'colour'"),
        ("emit tile", {}, "no KEY=VALUE"),
        ("show nowhere", {}, "does not exist"),
        ("replay .", {}, "holds no study.journal"),
        ("export . --format xml", {}, "use one of bundle, header, nanoflow, parquet, csv"),
    ],
)
@pytest.mark.slow
def test_bad_input_gets_a_short_message(tune, tmp_path, words, variables, complaint):
    done = tune(*words.split(), **variables)
    assert done.returncode == 2
    assert complaint in done.stderr
    assert len(done.stderr.splitlines()) <= 4
    assert done.stdout == ""
    assert not list(tmp_path.iterdir())


def test_shapes_become_problems():
    two = ["16x32x64", "8 X 8 X 8"]
    assert make_problems("gemm", two, None) == [Problem.gemm(16, 32, 64), Problem.gemm(8, 8, 8)]
    assert make_problems("grouped", two, None) == [Problem.grouped([(16, 32, 64), (8, 8, 8)])]
    assert make_problems("grouped", two, 4)[0] == Problem.experts(16, 32, 64, 4)
    right = make_problems("trmm", ["16x32", "16x32x32"], None, side="right")
    assert right == [Problem.trmm(16, 32, side="right")] * 2


@pytest.mark.slow
def test_space_accounts_for_every_row(tune):
    words = ("space", "--problem", "grouped", "--arch", "sm80", "--family", "cutlass2x")
    counted = json.loads(tune(*words, "--json").stdout)
    assert counted["legal"] + sum(counted["removed"].values()) == counted["total"]
    shown = tune(*words).stdout
    assert f"{counted['legal']:,} legal kernels" in shown
    assert "bytes of shared memory; sm80 has 166,912" in shown


@pytest.mark.slow
def test_emit_prints_the_tag_as_written_and_refuses_what_is_illegal(tune):
    assert "cutlass::arch::Sm90" in tune("emit", "arch=sm90", "tile=64x128x32").stdout
    done = tune("emit", "tile=256x128x64", "warp=64x64x64", "stages=5")
    assert (done.returncode, done.stdout) == (1, "")
    assert "fits_shared_memory: needs 245,760 bytes" in done.stderr


@pytest.mark.slow
def test_show_export_and_replay_agree(tune, tmp_path):
    run_synthetic(tmp_path / "out", [Problem.gemm(m, 512, 256, name="[b]x") for m in (16, 64)], 5)
    rows = [json.loads(line) for line in tune("show", "out", "--json").stdout.splitlines()]
    assert [row["m"] for row in rows] == [16, 64]
    assert "[b]x: gemm 16x512x256" in tune("show", "out").stdout
    assert len(tune("show", "out", "--trials").stdout.splitlines()) == 1 + 10

    assert json.loads(tune("export", "out", "--format", "json").stdout) == rows
    exported = list(csv.DictReader(io.StringIO(tune("export", "out", "--format", "csv").stdout)))
    assert [row["config"] for row in exported] == [row["config"] for row in rows]
    tune("export", "out", "--format", "parquet", "--out", "new/copy.parquet")
    assert tiletune.load(tmp_path / "new/copy.parquet").lookup(Problem.gemm(1, 512, 256)) == rows[0]

    replayed = tune("replay", "out", "--json", TILETUNE_NVCC="/no/nvcc")
    assert [json.loads(line) for line in replayed.stdout.splitlines()] == rows
    assert "recorded times" in replayed.stderr


@pytest.mark.slow
def test_doctor_gives_the_remedy(tune):
    assert tune("doctor").returncode == 0
    done = tune("doctor", "--json", CXX="no-such-c++")
    checks = {row["check"]: row for row in map(json.loads, done.stdout.splitlines())}
    assert done.returncode == 1
    assert {name for name, row in checks.items() if not row["ok"]} == {"gpu", "c++"}
    assert "install g++" in checks["c++"]["detail"]
