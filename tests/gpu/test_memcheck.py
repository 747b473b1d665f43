"""compute-sanitizer on one of our kernels of each structure. Run as a script, it launches them."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import build
from samples import (
    SHORT_TILES,
    awkward_layers,
    awkward_problems,
    dynamic_scheduler_configs,
    fused_layers,
    mma_problems,
    running_ahead,
    sample_configs,
)

from tiletune.runner.device import find_device
from tiletune.runner.driver import Memory
from tiletune.runner.launch import Kernel
from tiletune.runner.machine import find_machine
from tiletune.runner.operands import Operands
from tiletune.runner.support.kernels import Support
from tiletune.space.families import FAMILIES


def structures():
    target, found = find_machine().target, {}
    for problem in awkward_problems():
        for c in sample_configs(FAMILIES["wgmma"], problem, target, 9):
            loop = (c.problem, c.size, c.promotes, c.pingpong, c.width_step > 0, c.sharers > 1)
            ending = (c.problem, c.exchange, c.staged_store, c.split_k > 1, c.partials_in_stages)
            for structure in (loop, ending):
                found.setdefault(structure, (problem.row_major, c))
            if problem.scales == "block":
                found.setdefault(("block", *ending, c.consumers), (problem.row_major, c))
    for problem in awkward_layers():
        for c in sample_configs(FAMILIES["moe"], problem, target, 24):
            found.setdefault((problem, c.gather, c.sort), (problem, c))
            found.setdefault((c.block_scales, c.up_schedule, c.cluster_m), (problem, c))
            found.setdefault((c.down_schedule, c.staged_store, c.persistent), (problem, c))
            found.setdefault(
                (c.fused_quantize, c.fused_combine, c.persistent, c.gather), (problem, c)
            )
    for problem in mma_problems():
        for c in sample_configs(FAMILIES["mma"], problem, target, 12):
            found.setdefault((problem, c.exchange, c.scale_sums, c.sort), (problem, c))
            found.setdefault((c.problem, c.warps_k > 1, c.split_k > 1, c.persistent), (problem, c))
        hopper = FAMILIES["moe" if problem.kind == "moe" else "wgmma"]
        for c in sample_configs(hopper, problem, target, 3):
            found.setdefault((problem, c.family, c.cluster_m > 1), (problem, c))
    dynamic = [(SHORT_TILES, c) for c in dynamic_scheduler_configs(SHORT_TILES, target)]
    return list(dict.fromkeys([*found.values(), *dynamic, *fused_layers(), *running_ahead()]))


@pytest.mark.gpu
def test_memcheck_is_clean():
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None or find_device().capability != 90:
        pytest.skip("needs compute-sanitizer and an sm90 GPU")
    build([config for _, config in structures()])
    done = subprocess.run(
        [sanitizer, "--tool=memcheck", "--error-exitcode=1", sys.executable, __file__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    print(done.stdout[-3000:])
    assert done.returncode == 0, done.stderr
    assert "ERROR SUMMARY: 0 errors" in done.stdout


if __name__ == "__main__":
    support, chosen = Support(find_device()), structures()
    for (problem, config), built in zip(chosen, build([c for _, c in chosen]), strict=True):
        memory, kernel = Memory(), Kernel(built, config.launch_options)
        arguments = Operands(problem, support, memory, rotate=False).arguments(0)
        arguments.workspace = memory.allocate(kernel.workspace_bytes(arguments))
        kernel.launch(arguments, support.stream.handle)
        support.stream.synchronize()
        memory.close()
    print(f"launched {len(chosen)} kernels")
