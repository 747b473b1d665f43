"""Bundles and C programs of release 0.1.0 beside today's library. The kept bundle never changes."""

import ctypes
import hashlib
import json
import os
import re
import subprocess
import zlib

import pytest
from made_up_runs import FEW_WGMMA, kept_bundle, made_up_run

import tiletune
from tiletune import Problem
from tiletune.codegen.render import render_text
from tiletune.codegen.toolchain import find_host_compiler
from tiletune.export.dispatch_file import dispatch_text
from tiletune.export.routes import plan_products
from tiletune.export.winners import read_tuned
from tiletune.formats.abi import Arguments, Product
from tiletune.serving.bundle import withdrawn_kernels
from tiletune.serving.library import Library

pytestmark = pytest.mark.filterwarnings("ignore:.*was timed on")

KEPT = Problem.gemm(16, 512, 256)
KEPT_KERNEL = "wgmma_gemm_bf16_64x8x128_c1_s12_split2_6990c4d8"

# A driver with one H100, and a kernel that prints the arguments that reach it.
STAND_INS = r"""
#include <cstdio>
#include <cstring>
#include "tiletune.h"
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal; }
int cuDeviceGetName(char *name, int, int) { return !strcpy(name, "H100"); }
int cuDeviceGetAttribute(int *value, int key, int) { return *value = key == 75 ? 9 : 0, 0; }
int cuDevicePrimaryCtxRetain(void **context, int) { return *context = context, 0; }

int image_open(tiletune_kernel *) { return 0; }
size_t image_workspace(const tiletune_kernel *, const tiletune_arguments *) { return 256; }
int image_launch(const tiletune_kernel *, const tiletune_arguments *call, void *) {
  int newer = 0;
  for (auto byte = (const char *)(call->options + 8); byte < (const char *)(call + 1); ++byte) {
    newer |= *byte;
  }
  const tiletune_product &p = call->product;
  printf("%dx%dx%d d=%p ldd=%d alpha=%g workspace=%p newer=%d\n", p.m, p.n, p.k, p.d, int(p.ldd),
         call->alpha, call->workspace, newer);
  return 0;
}
}
"""

# Its arguments end where readable memory ends, so that reading one byte more is a fault.
CALLER = r"""
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
#include "tiletune.h"
int main(int argc, char **argv) {
  long page = sysconf(_SC_PAGESIZE);
  char *memory = mmap(0, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mprotect(memory + page, page, PROT_NONE)) return 1;
  tiletune_arguments *call = (tiletune_arguments *)(memory + page) - 1;
  *call = (tiletune_arguments){
      .product = {.m = 16, .n = 512, .k = 256, .a = (void *)0x100, .b = (void *)0x200,
                  .d = (void *)0x300, .lda = 256, .ldb = 256, .ldd = 512},
      .alpha = 2, .workspace = (void *)0x400};

  tiletune_bundle *bundle;
  if (tiletune_open(argv[1], 0, &bundle) || tiletune_prepare(bundle)) return puts(tiletune_error());
  tiletune_problem problem = {
      .kind = "gemm", .dtype = "bf16", .layout = "rc", .m = 16, .n = 512, .k = 256};
  const tiletune_plan *plan = tiletune_lookup(bundle, &problem);
  size_t bytes;
  if (tiletune_workspace(plan, call, &bytes) || tiletune_launch(plan, call, 0)) {
    return puts(tiletune_error());
  }
  call->bias = (void *)0x500;
  printf("%zu %d ", bytes, tiletune_launch(plan, call, 0) == TILETUNE_BAD_ARGUMENTS);
  call->bias = 0, call->product.ldb = 257;
  printf("%d\n", tiletune_launch(plan, call, 0) == TILETUNE_MISALIGNED);
  return 0;
}
"""
PRINTED = "16x512x256 d=0x300 ldd=512 alpha=2 workspace=0x400 newer=0\n256 1 1\n"


def compile_in(folder, source, *words):
    command = [find_host_compiler()[0], *words]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)


def edit_dispatch(bundle, edit):
    """Changes the records, and mends the checksums that cover them."""
    text = (bundle / "dispatch.txt").read_text()
    body = edit(text[text.index("\n") :]).encode()
    content = b"tiletune 1 %d" % zlib.adler32(body) + body
    (bundle / "dispatch.txt").write_bytes(content)
    manifest = json.loads((bundle / "bundle.json").read_text())
    manifest["sha256"]["dispatch.txt"] = hashlib.sha256(content).hexdigest()
    (bundle / "bundle.json").write_text(json.dumps(manifest))


@pytest.fixture
def kept(tmp_path):
    return kept_bundle(tmp_path)


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    """A folder with today's library, the stand-ins, and a caller built with the released header."""
    folder = tmp_path_factory.mktemp("today")
    released = kept_bundle(folder)
    (folder / "tiletune.h").write_text(render_text("bundle/tiletune.h.j2"))
    shared = ("-std=c++17", "-shared", "-fPIC", "-I.", "-xc++", "-", "-o")
    compile_in(folder, render_text("bundle/library.cpp.j2"), *shared, "libtiletune.so", "-ldl")
    compile_in(folder, STAND_INS, *shared, "libcuda.so.1")
    linked = (f"-L{folder}", "-ltiletune", "-o", folder / "caller")
    compile_in(released, CALLER, "-Iinclude", "-xc", "-", *linked)
    return folder


def run_caller(today, bundle):
    variables = os.environ | {"LD_LIBRARY_PATH": str(today)}
    done = subprocess.run([today / "caller", bundle], env=variables, capture_output=True, text=True)
    return done.returncode, done.stdout


def test_the_released_arguments_are_a_prefix_of_todays(kept):
    names = [name for name, _ in Arguments._fields_]
    released = names[: names.index("options") + 1]
    first_new = getattr(Arguments, names[len(released)])
    lines = [
        '#include "tiletune.h"',
        f"static_assert(sizeof(tiletune_product) == {ctypes.sizeof(Product)});",
        f"static_assert(sizeof(tiletune_arguments) == {first_new.offset});",
    ]
    for struct, twin, members in (
        ("tiletune_product", Product, [name for name, _ in Product._fields_]),
        ("tiletune_arguments", Arguments, released),
    ):
        for name in members:
            member = getattr(twin, name)
            lines.append(f"static_assert(offsetof({struct}, {name}) == {member.offset});")
            lines.append(f"static_assert(sizeof({struct}::{name}) == {member.size});")
    compile_in(kept, "\n".join(lines), "-std=c++17", "-fsyntax-only", "-Iinclude", "-xc++", "-")


@pytest.mark.slow
def test_a_released_caller_runs_on_a_bundle_of_today_and_is_not_over_read(today, tmp_path):
    made_up_run(tmp_path, [KEPT], "sm90", FEW_WGMMA, trials=1)
    products = plan_products(read_tuned(tmp_path / "best.parquet"))
    files = {"kernel.so": (today / "libcuda.so.1").read_bytes(), "kernel.cubin": b"unused"}
    builds = {route.config.kernel_name: {90: tuple(files)} for route in products[0].routes}
    files["dispatch.txt"] = dispatch_text("H100", files, builds, products)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert run_caller(today, tmp_path) == (0, PRINTED)


@pytest.mark.slow
def test_todays_library_opens_the_released_bundle_and_checks_its_calls(today, kept):
    (kept / "lib/libtiletune.so").write_bytes((today / "libtiletune.so").read_bytes())
    library = Library(kept)
    assert (
        library.plan(KEPT).kernel == library.plan(Problem.gemm(7, 512, 256)).kernel == KEPT_KERNEL
    )
    assert library.plan(Problem.gemm(16, 512, 256, bias=True)) is None

    (launcher,), stand_in = kept.glob("kernels/sm90/*.so"), (today / "libcuda.so.1").read_bytes()
    before, after = zlib.adler32(launcher.read_bytes()), zlib.adler32(stand_in)
    launcher.write_bytes(stand_in)
    edit_dispatch(kept, lambda text: text.replace(f".so {before}", f".so {after}"))
    assert run_caller(today, kept) == (0, PRINTED)


@pytest.mark.parametrize("kind", ["gemm", "trmm"])
def test_python_does_not_run_a_released_f64_wgmma_kernel(kept, kind):
    name = KEPT_KERNEL.replace("gemm_bf16", f"{kind}_f64")
    edit_dispatch(kept, lambda text: text.replace(KEPT_KERNEL, name))
    assert withdrawn_kernels(kept) == {name}
    with pytest.warns(UserWarning, match=f"wrong results, such as {name}.*export the bundle again"):
        library = Library(kept)
    assert library.plan(KEPT) is None
    with pytest.warns(UserWarning, match="wrong results"):
        assert tiletune.load(kept).lookup(KEPT), "the bundle still opens"


@pytest.mark.filterwarnings("error:.*wrong results")
@pytest.mark.parametrize(
    ("release", "start"),
    [
        ("0.1.0", "wgmma_gemm_bf16"),
        ("0.1.0", "wgmma_trmm_f32"),
        ("0.1.0", "cutlass2x_gemm_f64"),
        (tiletune.__version__, "wgmma_gemm_f64"),
    ],
)
def test_other_kernels_and_later_releases_are_not_withdrawn(kept, release, start):
    name = KEPT_KERNEL.replace("wgmma_gemm_bf16", start)
    edit_dispatch(kept, lambda text: text.replace(KEPT_KERNEL, name))
    manifest = kept / "bundle.json"
    manifest.write_text(re.sub(r'"0\.1\.0"', f'"{release}"', manifest.read_text()))
    assert Library(kept).plan(KEPT).kernel == name
