"""Bundles without a GPU: what they hold, their look-ups, and everything that is refused."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from fleet_runs import SMALL, fleet_run
from made_up_runs import DEVICE, FEW_CUTLASS, FEW_WGMMA, compile_example, kept_bundle, made_up_run

import tiletune
from tiletune import Problem, TiletuneError
from tiletune.codegen.cache import Cache
from tiletune.codegen.toolchain import find_host_compiler
from tiletune.export.bundle import export_bundle
from tiletune.export.winners import read_tuned
from tiletune.serving.library import Library
from tiletune.studies.storage.merge import merge_runs

pytestmark = [pytest.mark.compiler, pytest.mark.filterwarnings("ignore:.*was timed on")]

DENSE = [Problem.gemm(m, 512, 256) for m in (16, 256)]
EXPERTS, TRMM = Problem.experts(64, 512, 256, 8), Problem.trmm(256, 128, dtype="bf16", layout="ccc")
FASTER = {DENSE[1]: "cublasGemmEx", EXPERTS: "cublasGemmGroupedBatchedEx"}

# Enough of a driver to say which GPUs there are: one for each digit of MAJORS.
DRIVER = """
#include <cstdlib>
#include <cstring>
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGet(int *d, int ordinal) { return (*d = ordinal) >= int(strlen(getenv("MAJORS"))); }
int cuDeviceGetName(char *name, int, int) { return !strcpy(name, getenv("MODEL")); }
int cuDeviceGetAttribute(int *value, int key, int d) {
  return *value = key == 75 ? getenv("MAJORS")[d] - '0' : 0, 0;
}
}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, problems = tmp_path_factory.mktemp("run"), [*DENSE, EXPERTS, TRMM]
    made_up_run(folder, problems, "sm90", FEW_WGMMA, trials=1, baselines=FASTER, hashed=True)
    export_bundle(folder)
    return folder


@pytest.fixture
def bundle(run, tmp_path):
    return shutil.copytree(run / "bundle", tmp_path / "a moved bundle")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    command = [find_host_compiler()[0], "-shared", "-fPIC", "-xc++", "-", "-o", "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, cwd=folder, check=True)
    return folder


@pytest.fixture
def load_on(driver):
    def load(bundle, majors, model):
        script = (
            "import sys, tiletune; tiletune.load(sys.argv[1])\n"
            "assert not {'optuna', 'pandas', 'jinja2', 'torch'} & sys.modules.keys()"
        )
        machine = os.environ | {"LD_LIBRARY_PATH": str(driver), "MAJORS": majors, "MODEL": model}
        command = [sys.executable, "-c", script, bundle]
        return subprocess.run(command, env=machine, capture_output=True, text=True).stderr

    return load


def test_a_merged_run_serves_each_gpu_its_own_winners(driver, tmp_path):
    runs = [
        fleet_run(tmp_path / model, model, {SMALL: 10}, place=place, hashed=True)
        for place, model in enumerate(("H100", "H200"))
    ]
    winners = [tiletune.load(run).lookup(SMALL)["kernel"] for run in runs]
    assert winners[0] != winners[1]
    merge_runs(runs, tmp_path / "fleet", print)
    bundle = export_bundle(tmp_path / "fleet")
    assert json.loads((bundle / "bundle.json").read_text())["format_version"] == 2
    script = (
        "import sys, tiletune\n"
        "table, problem = tiletune.load(sys.argv[1]), tiletune.Problem.gemm(16, 512, 256)\n"
        "library = table._dispatcher.library\n"
        "library._opened[-1] = library._opened[0]  # this driver cannot load kernels\n"
        "print(library.plan(problem).kernel)\n"
        "print(table.lookup(problem)['kernel'])"
    )

    def served(major, model):
        machine = os.environ | {"LD_LIBRARY_PATH": str(driver), "MAJORS": major, "MODEL": model}
        command = [sys.executable, "-c", script, bundle]
        done = subprocess.run(command, env=machine, capture_output=True, text=True)
        return done.stdout.split(), done.stderr

    assert served("9", "H100") == ([winners[0]] * 2, "")
    assert served("9", "H200") == ([winners[1]] * 2, "")
    kernels, said = served("9", "H800")
    assert kernels == [winners[0]]
    assert "was timed on the H100, and this GPU is the H800" in said
    assert served("8", "A100")[1].count("holds code for sm90, and the A100 is sm80") == 2


def test_a_merged_winner_that_was_timed_as_another_build_is_refused(tmp_path):
    now = fleet_run(tmp_path / "now", "H100", {SMALL: 10}, hashed=True)
    old = fleet_run(tmp_path / "old", "H100", {(twin := Problem.gemm(15, 512, 256)): 10})
    merge_runs([now, old], tmp_path / "both", print)
    table = tiletune.load(tmp_path / "both")
    assert table.lookup(SMALL)["kernel"] == table.lookup(twin)["kernel"]
    with pytest.raises(TiletuneError, match="cannot be had as it was timed"):
        export_bundle(tmp_path / "both")


def test_it_holds_the_timed_binaries_and_their_sources(run, bundle):
    shipped = {path.read_bytes() for path in bundle.glob("kernels/sm90/*")}
    for winner in read_tuned(run / "best.parquet").winners:
        timed = Cache().find(winner.row["kernel_hash"])
        assert {Path(timed.image).read_bytes(), Path(timed.library).read_bytes()} <= shipped
        assert winner.kernel in (bundle / "sources" / f"{winner.kernel}.cu").read_text()


def test_the_library_finds_each_winner_and_nothing_untuned(bundle):
    table, library = tiletune.load(bundle), Library(bundle)
    for problem in (*DENSE, EXPERTS, TRMM):
        assert library.plan(problem).kernel == table.lookup(problem)["kernel"]
    assert library.plan(Problem.gemm(77, 512, 256, alpha=2))
    assert library.plan(Problem.trmm(320, 128, dtype="bf16", layout="ccc"))
    for problem in (
        Problem.gemm(16, 256, 512),
        Problem.gemm(16, 512, 256, dtype="f16"),
        Problem.gemm(16, 512, 256, layout="rr"),
        Problem.gemm(16, 512, 256, bias=True),
        Problem.gemm(16, 512, 256, batch=2),
        Problem.experts(64, 512, 256, 4),
        Problem.grouped([(8, 512, 256)] * 8),
        Problem.trmm(321, 128, dtype="bf16", layout="ccc"),
        Problem.trmm(256, 128, dtype="bf16", layout="ccc", fill="upper"),
    ):
        assert library.plan(problem) is None, problem


def test_a_vendor_is_named_only_where_it_was_timed_faster_and_needs_no_host_sizes(bundle):
    problems = (*DENSE, Problem.gemm(255, 512, 256), EXPERTS)
    vendors = [Library(bundle).plan(problem).faster_vendor for problem in problems]
    assert vendors == [None, "cublasGemmEx", None, None]


def test_loading_checks_the_architecture_and_the_model(bundle, load_on):
    assert load_on(bundle, "9", DEVICE) == load_on(bundle, "89", DEVICE) == ""
    assert "this GPU is the H200" in load_on(bundle, "9", "H200")
    assert "holds code for sm90, and the A100 is sm80" in load_on(bundle, "8", "A100")


def test_any_damaged_or_missing_file_is_named(bundle):
    for path in sorted(path for path in bundle.rglob("*") if path.is_file()):
        content, name = path.read_bytes(), str(path.relative_to(bundle))
        path.write_bytes(content[:-9])
        with pytest.raises(TiletuneError, match=f"damaged: {name}"):
            tiletune.load(bundle)
        path.unlink()
        with pytest.raises(TiletuneError, match=f"damaged: {name}"):
            tiletune.load(bundle)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"format_version": 9}, "format version 9, and this tiletune reads up to 2; upgrade"),
        ({"sha256": {}}, "does not list best.parquet"),
        ({"sha256": {"../best.parquet": ""}}, "no file of a bundle"),
        ({"sha256": []}, "not a bundle's manifest"),
    ],
)
def test_a_manifest_that_is_too_new_or_wrong_is_refused(bundle, change, complaint):
    manifest = bundle / "bundle.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(TiletuneError, match=complaint):
        tiletune.load(bundle)


def test_the_c_library_checks_what_it_reads_by_itself(bundle):
    file = bundle / "dispatch.txt"
    text = file.read_bytes()
    body = text[text.index(b"\n") :] + b"plan 1 2 1 99 - 0 0 0 0 0 0 0 0\n"
    for content, complaint in (
        (text.replace(b"tiletune 1", b"tiletune 9"), "format version 9, and this library reads 2"),
        (text.replace(b" 512 ", b" 513 "), "dispatch.txt is damaged"),
        (b"tiletune 1 %d" % zlib.adler32(body) + body, "dispatch.txt is damaged"),
        (b"", "missing, empty or unreadable"),
    ):
        file.write_bytes(content)
        with pytest.raises(TiletuneError, match=complaint):
            Library(bundle)


def test_the_example_builds_and_says_what_is_wrong(bundle, tmp_path):
    done = subprocess.run(
        [compile_example(bundle, tmp_path), tmp_path, "bf16", "1", "8", "8"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "dispatch.txt is missing" in done.stderr) == (1, True)


def test_a_smaller_bundle_replaces_the_last_and_keeps_the_users_files(tune, run, bundle):
    mine = [bundle / "example", bundle / "lib/mine.so"]
    for path in mine:
        path.write_text("built here")
    done = tune("export", run, "--format", "bundle", "--max-kernels", "3", "--out", bundle)
    assert re.search(r"The loss is [\d.]+% on average.*\n.*3 kernels for 4 problems", done.stderr)
    assert len(list(bundle.glob("kernels/*/*.cubin"))) == 3
    assert [path.read_text() for path in mine] == ["built here"] * 2
    table, library = tiletune.load(bundle), Library(bundle)
    assert len({table.lookup(p)["kernel"] for p in DENSE} | {library.plan(DENSE[0]).kernel}) == 1
    assert len(tiletune.load(bundle / "best.parquet")) == 4


def test_one_tuned_for_sm80_on_a_newer_gpu_holds_code_for_both(tmp_path, load_on):
    sizes = Problem.grouped([(8, 64, 32), (24, 128, 64)])
    made_up_run(tmp_path, [sizes], "sm80", FEW_CUTLASS, trials=1, timed_on=90, hashed=True)
    export_bundle(tmp_path)
    for capability in (80, 90):
        (library,) = (tmp_path / f"bundle/kernels/sm{capability}").iterdir()
        content = library.read_bytes()
        # A fat binary's first entry follows its header of 16 bytes, and names its architecture.
        starts = (found.start() for found in re.finditer(b"\x50\xed\x55\xba\x01\0\x10\0", content))
        assert {struct.unpack_from("<I", content, at + 44)[0] for at in starts} == {capability}
    assert "holds code for sm80 and sm90" in load_on(tmp_path / "bundle", "7", "V100")
    assert load_on(tmp_path / "bundle", "8", DEVICE) == ""
    library = Library(tmp_path / "bundle")
    assert library.plan(sizes)
    assert not library.plan(Problem.grouped([(8, 63, 32), (24, 128, 64)]))


def test_a_bundle_of_format_1_still_opens(tmp_path, load_on):
    """Every release must pass this with the bundle as it is."""
    bundle = kept_bundle(tmp_path)
    assert load_on(bundle, "9", "NVIDIA H100 80GB HBM3") == ""
    row = tiletune.load(bundle / "best.parquet").lookup(DENSE[0])
    assert Library(bundle).plan(DENSE[0]).kernel == row["kernel"]


def test_a_table_alone_runs_nothing(run):
    with pytest.raises(TiletuneError, match="--format bundle"):
        tiletune.load(run).stats()
