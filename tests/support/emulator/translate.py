"""Turns CUDA source into a library for the CPU, in which each PTX instruction is a function."""

import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
HEADERS = "".join((HERE / name).read_text() for name in ("threads.h", "builtins.h", "ptx.h"))

ASM = re.compile(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)([^;]*)\);')
OPERAND = re.compile(r'"[=+]?[a-z]"\((.*?)\)\s*(?=[,:]\s*(?:"|:)|$)', re.S)
KERNEL = re.compile(
    r"(__global__ void[^{]*?\w+\()(?:const )?(?:__grid_constant__ )?(\w+) (\w+\) {)"
)


def as_call(statement):
    mnemonic, _, text = "".join(re.findall(r'"([^"]*)"', statement[1])).partition(" ")
    name = re.sub(r"\W+", "_", mnemonic).strip("_")
    if not name or not re.search(rf"\b{name}\b", HEADERS):
        return f'emulator::require(false, "{mnemonic} is not emulated");'
    operands = OPERAND.findall(statement[2])
    words = re.findall(r"%?\d+", text)
    arguments = (operands[int(word[1:])] if word[0] == "%" else word for word in words)
    return f"ptx::{name}({', '.join(arguments)});"


def build(source, library):
    source = re.sub(r"extern __shared__.*", "", ASM.sub(as_call, source))
    flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing"]
    flags += ["-U_FORTIFY_SOURCE", "-fno-gnu-unique", "-Wl,-Bsymbolic"]
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    command = ["g++", *flags, "-x", "c++", "-", "-o", str(library)]
    text = HEADERS + KERNEL.sub(r"\1const \2 &\3", source)
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[:4000]
    return library
