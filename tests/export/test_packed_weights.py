"""What a bundle's C library does for 4-bit weights, around a kernel that does nothing."""

import ctypes
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import tiletune
from tiletune import Problem, TiletuneError
from tiletune.codegen.render import render_text
from tiletune.codegen.toolchain import find_host_compiler
from tiletune.export import dispatch_file
from tiletune.export.routes import Route, RoutedProblem
from tiletune.formats.abi import WEIGHT_FLAGS
from tiletune.serving import library
from tiletune.space.weight_formats import PACKED_LAYOUT, WEIGHT_FORMATS

pytestmark = pytest.mark.slow

PROBLEMS = [
    Problem.gemm(16, 24, 256, weight_format="int4g128"),
    Problem.experts(16, 24, 96, 4, weight_format="uint4g32"),
    Problem.moe(16, 256, 64, 4, 2, weight_format="uint4g64"),
    Problem.gemm(16, 24, 256),
]
DRIVER_AND_KERNEL = """
#include <cstring>
extern "C" {
int cuInit() { return 0; }
int cuDeviceGet(int *d, int ordinal) { return *d = ordinal; }
int cuDeviceGetName(char *name) { return !strcpy(name, "GPU"); }
int cuDeviceGetAttribute(int *value, int key) { return *value = key == 75 ? 8 : 0, 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int idle_open() { return 0; }
size_t idle_workspace() { return 0; }
int idle_launch() { return 0; }
}
"""
LAUNCH = """
import json, operator, pathlib, sys
from tiletune import Problem
from tiletune.formats.abi import Arguments
from tiletune.serving.library import Library

library, (row, fields) = Library(pathlib.Path(sys.argv[1])), json.loads(sys.argv[2])
call = Arguments()
for field, value in fields.items():
    holder, _, name = field.rpartition(".")
    setattr(getattr(call, holder) if holder else call, name, value)
status = library.launch(library.plan(Problem.from_row(row), 0).address, call, 0)
print(library._error() if status else "launched")
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    (folder / "lib").mkdir()
    (folder / "bundle.json").write_text("{}")
    (folder / "tiletune.h").write_text(render_text("bundle/tiletune.h.j2"))
    for name, source in (
        ("lib/libtiletune.so", render_text("bundle/library.cpp.j2")),
        ("libcuda.so.1", DRIVER_AND_KERNEL),
    ):
        command = [find_host_compiler()[0], "-std=c++17", "-shared", "-fPIC", "-I.", "-xc++", "-"]
        subprocess.run(
            [*command, "-o", name, "-ldl"], input=source, text=True, cwd=folder, check=True
        )
    write_dispatch(folder, folder)
    return folder


def write_dispatch(bundle, folder):
    route = Route(1, 64, 1, SimpleNamespace(kernel_name="idle", launch_options=()))
    files = {"libcuda.so.1": (bundle / "libcuda.so.1").read_bytes()}
    builds = {"idle": {80: ("libcuda.so.1", None)}}
    products = [RoutedProblem(problem, (route,)) for problem in PROBLEMS]
    text = dispatch_file.dispatch_text("GPU", files, builds, products)
    (folder / "dispatch.txt").write_bytes(text)


def pack_in_c(bundle, flag, codes, scales, zeros):
    """Returns the error, or the three arrays that were written."""
    c = ctypes.CDLL(str(bundle / "lib/libtiletune.so"))
    c.tiletune_error.restype = ctypes.c_char_p
    n, k = codes.shape
    written = [np.zeros((n, k // 8), np.int32)]
    written += [None if x is None else np.zeros(x.shape[::-1], x.dtype) for x in (scales, zeros)]
    pointers = [None if x is None else x.ctypes for x in (codes, scales, zeros, *written)]
    if c.tiletune_pack(flag, n, k, *pointers):
        assert not any(each.any() for each in written if each is not None)
        return c.tiletune_error().decode()
    return written


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_c_packs_the_same_bytes_as_python(bundle, format):
    torch = pytest.importorskip("torch")
    from packed_samples import plain_weights

    def as_numpy(tensors):
        return [None if each is None else each.numpy() for each in tensors]

    plain = plain_weights((13, 384), format, torch.float16)
    in_c = pack_in_c(bundle, WEIGHT_FLAGS[f"{format}_weights"], *as_numpy(plain))
    np.testing.assert_equal(in_c, as_numpy(tiletune.pack(*plain, format=format).arrays()))


def test_c_refuses_what_it_cannot_pack_and_writes_nothing(bundle):
    codes, zeros = np.full((4, 64), 3, np.uint8), np.full((4, 2), 3, np.uint8)
    scales, flag = zeros.astype(np.float16), WEIGHT_FLAGS["uint4g32_weights"]
    for arguments, complaint in (
        ((flag | 1, codes, scales, zeros), "give one such as"),
        ((flag, codes + 13, scales, zeros), "codes holds 16"),
        ((flag, codes, scales, zeros + 13), "zeros holds 16"),
        ((flag, codes, scales, None), "uint4g32 has zero points"),
        ((flag, codes, None, zeros), "must not be null"),
        ((flag, codes[:0], scales, zeros), "1 or more"),
        ((WEIGHT_FLAGS["int4g32_weights"], codes, scales, zeros), "has no zero points"),
        ((WEIGHT_FLAGS["uint4g128_weights"], codes, scales, zeros), "groups of 128 do not divide"),
    ):
        assert complaint in pack_in_c(bundle, *arguments)


def test_the_header_is_c_and_names_the_formats_and_the_layout(bundle):
    lines = [
        '#include "tiletune.h"',
        f'_Static_assert(TILETUNE_PACKED_LAYOUT == {PACKED_LAYOUT}, "");',
    ]
    lines += [f'_Static_assert(TILETUNE_{k.upper()} == {v}, "");' for k, v in WEIGHT_FLAGS.items()]
    command = [find_host_compiler()[0], "-xc", "-std=c11", "-pedantic-errors", "-fsyntax-only", "-"]
    done = subprocess.run(
        command, input="\n".join(lines), text=True, cwd=bundle, capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_a_plan_is_for_one_format(bundle):
    opened = library.Library(bundle)
    assert all(map(opened.plan, PROBLEMS))
    assert not opened.plan(replace(PROBLEMS[0], weight_format="uint4g128"))


def test_python_refuses_kernels_that_read_another_layout(bundle, monkeypatch):
    monkeypatch.setattr(library, "PACKED_LAYOUT", PACKED_LAYOUT + 1)
    opened = library.Library(bundle)
    assert opened.plan(PROBLEMS[-1])
    with pytest.raises(TiletuneError, match=f"read packed layout {PACKED_LAYOUT}, and this"):
        opened.plan(PROBLEMS[0])


def test_a_library_refuses_kernels_that_read_another_layout(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch_file, "PACKED_LAYOUT", PACKED_LAYOUT + 1)
    write_dispatch(bundle, tmp_path)
    (tmp_path / "lib").symlink_to(bundle / "lib")
    with pytest.raises(TiletuneError, match=f"has kernels for packed layout {PACKED_LAYOUT + 1}"):
        library.Library(tmp_path)


def right_call(problem):
    """The fields of a call, with addresses that nothing reads."""
    n, k = problem.n, problem.k
    sizes = {"m": problem.m, "n": n, "k": k, "lda": k, "ldb": k // 8, "ldd": n}
    call = {f"product.{name}": x for name, x in (sizes | dict.fromkeys("abd", 256)).items()}
    call |= {"group_scales_b": 256, "zeros_b": 256 * problem.weight_format.startswith("u")}
    if problem.kind == "grouped":
        call |= {"offsets": 256, "stride_b": n * k // 8}
    if problem.kind == "moe":
        tensors = ("down", "group_scales_down", "zeros_down", "expert_ids", "routing_weights")
        layer = dict.fromkeys(tensors, 256) | {"ld_down": n // 8, "id_bytes": 4}
        call |= {f"layer.{name}": x for name, x in layer.items()}
        call |= {"product.ldd": k, "stride_b": n * k // 4, "layer.stride_down": n * k // 8}
    return call


@pytest.mark.parametrize(
    ("number", "change", "said"),
    [
        (0, {}, "launched"),
        (0, {"product.ldb": 28}, "b has the leading dimension 28 .* at least 32"),
        (0, {"product.ldb": 34}, "strides of b must be multiples of 16 bytes"),
        (0, {"group_scales_b": 0}, "needs group_scales_b"),
        (0, {"group_scales_b": 264}, "group_scales_b must be multiples of 16 bytes"),
        (0, {"zeros_b": 256}, "has no zeros_b"),
        (1, {"zeros_b": 264}, "launched"),
        (1, {"zeros_b": 260}, "zeros_b must be multiples of 8 bytes"),
        (1, {"stride_b": 290}, "strides of b must be multiples of 16 bytes"),
        (2, {}, "launched"),
        (2, {"layer.ld_down": 4}, "down has the leading dimension 4 .* at least 8"),
        (2, {"layer.zeros_down": 0}, "needs zeros_down"),
        (2, {"layer.group_scales_down": 258}, "group_scales_down must be multiples of 16"),
    ],
)
def test_a_launch_holds_packed_weights_against_the_plan(bundle, number, change, said):
    problem = PROBLEMS[number]
    call = json.dumps([problem.to_row(), right_call(problem) | change])
    done = subprocess.run(
        [sys.executable, "-c", LAUNCH, bundle, call],
        env=os.environ | {"LD_LIBRARY_PATH": str(bundle)},
        capture_output=True,
        text=True,
    )
    assert re.search(said, done.stdout), done.stdout + done.stderr
