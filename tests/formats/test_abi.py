"""The kernels' arguments, in Python and in C."""

import ctypes
import os
import subprocess
from pathlib import Path

from tiletune.codegen.render import TEMPLATES
from tiletune.formats import abi


def test_python_lays_out_the_arguments_as_c_does(tmp_path):
    twins = {
        "tiletune_product": abi.Product,
        "tiletune_strides": abi.Strides,
        "tiletune_layer": abi.Layer,
        "tiletune_arguments": abi.Arguments,
        "tiletune_kernel": abi.OpenedKernel,
    }
    lines = [f'#include "{TEMPLATES / "abi.h"}"']
    for name, twin in twins.items():
        lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(twin)});")
        for member, _ in twin._fields_:
            lines.append(
                f"static_assert(offsetof({name}, {member}) == {getattr(twin, member).offset});"
            )
    Path(tmp_path, "check.cpp").write_text("\n".join(lines))
    command = [os.environ.get("CXX", "g++"), "-std=c++17", "-fsyntax-only", "check.cpp"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
