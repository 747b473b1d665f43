"""Builds examples/moe_layer.c against a bundle."""

import subprocess
from pathlib import Path

from tiletune.codegen.toolchain import find_toolchain


def compile_moe_example(bundle, folder):
    nvcc = find_toolchain(90).nvcc.path
    command = [nvcc, Path(__file__).parents[2] / "examples/moe_layer.c", f"-I{bundle}/include"]
    command += [f"-L{bundle}/lib", f"-L{nvcc.parents[1]}/lib", "-ltiletune"]
    command += ["-Xlinker", f"-rpath,{bundle}/lib", "-o", folder / "moe_layer"]
    subprocess.run(command, check=True)
    return folder / "moe_layer"
