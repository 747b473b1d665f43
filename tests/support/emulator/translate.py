"""Turns CUDA source into a library for the CPU, in which each PTX instruction is a function."""

import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
HEADER_NAMES = ("threads.h", "builtins.h", "ptx.h", "tensor_map.h", "ptx_sm90.h")
HEADERS = "".join((HERE / name).read_text() for name in HEADER_NAMES)

NO_EFFECT = re.compile(r"$|fence|wgmma.fence|prefetch|createpolicy|setmaxnreg|cp.async.wait_all")
# Statements that are more than a mnemonic. Their functions take the operands, and no constants.
STATEMENTS = {
    r"bar.sync 0;": "__syncthreads",
    r"elect.sync": "ptx::elect",
    r"^mbarrier.init": "ptx::barrier_init",
    r"^mbarrier.arrive.shared::": "ptx::barrier_arrive",
    r"^mbarrier.arrive.expect_tx.shared::cta": "ptx::barrier_expect",
    r"mbarrier.try_wait": "ptx::barrier_wait",
    r"@p cp.async.* (\d+), %2": r"ptx::copy_if<\1>",
    r"^cp.async.mbarrier.arrive.noinc": "ptx::arrive_after_copies",
    r"^cp.async.bulk.tensor.(\dd).shared(?!.*multicast)": r"ptx::load_box_\1",
    r"^cp.async.bulk.tensor.3d.shared.*multicast": "ptx::multicast_box",
    r"^st.async.*u32": "ptx::send_word",
    r"wgmma.mma_async.*k32.f32.e4m3": "ptx::wgmma<ptx::E4m3>",
    r"wgmma.mma_async.*k16.f32.f16.*1, 1(, 0)+;": "ptx::wgmma<ptx::F16>",
    r"wgmma.mma_async.*k16.f32.bf16.*1, 1(, 0)+;": "ptx::wgmma<ptx::Bf16>",
}

ASM = re.compile(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)([^;]*)\);')
OPERAND = re.compile(r'"[=+]?[a-z]"\((.*?)\)\s*(?=[,:]\s*(?:"|:)|$)', re.S)
KERNEL = re.compile(
    r"(__global__ void[^{]*?\w+\()(?:const )?(?:__grid_constant__ )?(\w+) (\w+\) {)"
)


def as_call(statement):
    whole = "".join(re.findall(r'"([^"]*)"', statement[1]))
    operands = OPERAND.findall(statement[2].strip())
    if NO_EFFECT.match(whole):
        return ";"
    for pattern, function in STATEMENTS.items():
        if found := re.search(pattern, whole):
            arguments = (operands[int(number)] for number in re.findall(r"%(\d+)", whole))
            return f"{found.expand(function)}({', '.join(arguments)});"
    mnemonic, _, text = whole.partition(" ")
    name = re.sub(r"\W+", "_", mnemonic).strip("_")
    if not name or not re.search(rf"\b{name}\b", HEADERS):
        return f'emulator::require(false, "{mnemonic} is not emulated");'
    words = re.findall(r"%?\d+", text)
    arguments = (operands[int(word[1:])] if word[0] == "%" else word for word in words)
    return f"ptx::{name}({', '.join(arguments)});"


def run_gcc(source, *words):
    command = ["g++", *map(str, words), "-x", "c++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[:4000]
    return done.stdout


def build(source, library):
    source = run_gcc(source, "-E", "-P", "-D__CUDA_ARCH__=800")  # some instructions are in macros
    source = re.sub(r"extern __shared__.*", "", ASM.sub(as_call, source))
    flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing"]
    flags += ["-U_FORTIFY_SOURCE", "-fno-gnu-unique", "-Wl,-Bsymbolic"]
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    run_gcc(HEADERS + KERNEL.sub(r"\1const \2 &\3", source), *flags, "-o", library)
    return library
