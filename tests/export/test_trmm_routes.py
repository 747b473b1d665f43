"""TRMMs near the tuned ones in both m and n, as the C library finds them."""

import itertools
import subprocess
from dataclasses import replace

import pytest
from made_up_runs import FEW_WGMMA, PLAIN, kept_bundle, tuned_run

import tiletune
from tiletune import Problem
from tiletune.codegen.render import render_text
from tiletune.codegen.toolchain import find_host_compiler
from tiletune.export.dispatch_file import dispatch_text
from tiletune.export.routes import plan_products
from tiletune.export.trmm_routes import with_near_trmms
from tiletune.serving.library import Library

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*was timed on")]

SIZES = (1, 127, 128, 129, 130, 132, 200, 255, 256, 257, 258, 264, 511, 512, 513, 1024)


@pytest.fixture(scope="module")
def c_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "tiletune.h").write_text(render_text("bundle/tiletune.h.j2"))
    command = [find_host_compiler()[0], "-std=c++17", "-shared", "-fPIC", "-I.", "-xc++", "-"]
    source = render_text("bundle/library.cpp.j2")
    subprocess.run([*command, "-o", "built.so"], input=source, text=True, cwd=folder, check=True)
    return folder / "built.so"


def opened(folder, tuned, c_library):
    """The library on a bundle without binaries, and a configuration of each of its kernels."""
    products = with_near_trmms(tuned, plan_products(tuned))
    configs = {r.config.kernel_name: r.config for product in products for r in product.routes}
    builds = {name: {90: ("none.so", None)} for name in configs}
    (folder / "dispatch.txt").write_bytes(dispatch_text("a GPU", {}, builds, products))
    (folder / "bundle.json").write_text("{}")
    (folder / "lib").mkdir()
    (folder / "lib/libtiletune.so").symlink_to(c_library)
    return Library(folder), configs


def sized(problem, m, n):
    return replace(problem, m=m, n=n, k=m if problem.side == "left" else n)


@pytest.mark.parametrize(
    ("options", "arch"),
    [
        ({}, "sm90"),
        ({"dtype": "f64", "side": "right", "layout": "ccc", "trans": True}, "sm90"),
        ({"dtype": "bf16", "side": "right"}, "sm90"),
        ({"dtype": "tf32", "fill": "upper"}, "sm80"),
    ],
    ids=str,
)
def test_near_sizes_get_a_kernel_wherever_one_is_legal(tmp_path, c_library, options, arch):
    problem = Problem.trmm(256, 256, **options)
    tuned = tuned_run(tmp_path, [problem], arch, FEW_WGMMA if arch == "sm90" else PLAIN)
    library, configs = opened(tmp_path, tuned, c_library)
    assert library.plan(problem).kernel == tuned.winners[0].kernel
    assert library.plan(sized(problem, 200, 264))
    for m, n in itertools.product(SIZES, SIZES):
        asked = sized(problem, m, n)
        if plan := library.plan(asked):
            assert tuned.allows(configs[plan.kernel], asked), asked
            assert 128 <= n <= 512
        elif 128 <= min(m, n) <= max(m, n) <= 512:
            assert not any(tuned.allows(timing.config, asked) for timing in tuned.timings), asked


def test_each_tuned_size_keeps_its_winner(tmp_path, c_library):
    problems = [Problem.trmm(256, 256), Problem.trmm(256, 300), Problem.trmm(2048, 1024)]
    tuned = tuned_run(tmp_path, problems, "sm90", FEW_WGMMA)
    library, _ = opened(tmp_path, tuned, c_library)
    assert [library.plan(w.problem).kernel for w in tuned.winners] == [
        winner.kernel for winner in tuned.winners
    ]
    assert library.plan(Problem.trmm(256, 258)) and library.plan(Problem.trmm(700, 701))
    assert not library.plan(Problem.trmm(256, 258, fill="upper"))
    assert tiletune.load(tmp_path / "best.parquet").lookup(Problem.trmm(256, 304))["n"] == 300


def test_the_released_library_passes_over_the_near_sizes(tmp_path):
    tuned = tuned_run(tmp_path, [Problem.trmm(256, 256)], "sm90", FEW_WGMMA)
    library, _ = opened(tmp_path, tuned, kept_bundle(tmp_path) / "lib/libtiletune.so")
    assert library.plan(Problem.trmm(256, 256)).kernel == tuned.winners[0].kernel
    assert not library.plan(Problem.trmm(256, 258)) and not library.plan(Problem.trmm(264, 264))
