"""Run folders of made-up GPUs, with real kernels and times that the test chooses."""

from contextlib import nullcontext

from made_up_runs import FEW_WGMMA, PLAIN

from tiletune import Problem
from tiletune.codegen.builder import Builder
from tiletune.codegen.cache import Cache
from tiletune.codegen.toolchain import find_toolchain
from tiletune.runner.result import Comparison, Result, Status
from tiletune.space.families import legal_spaces
from tiletune.space.ranking import rank
from tiletune.space.target import TARGETS
from tiletune.studies.records import Final, KernelRecord
from tiletune.studies.storage.store import Store

SMALL, WIDE = Problem.gemm(16, 512, 256), Problem.gemm(16, 1024, 256)


def fleet_run(folder, device, times_us, *, arch="sm90", place=0, hashed=False, wrong=None, **more):
    """Add a trial and a final for each problem, of the kernel at `place` in the model's ranking.

    `wrong` is the place of another kernel, which fails. Hashes need nvcc.
    """
    target = TARGETS[arch]
    environment = {"arch": arch, "device": device, "capability": str(target.capability)}
    environment |= {"hardware": target.typical.to_json(), **more}
    building = Builder(find_toolchain(target.capability), Cache()) if hashed else nullcontext()
    with building as builder, Store(folder) as store:

        def kernel(problem, place):
            narrowed = FEW_WGMMA if arch == "sm90" else PLAIN
            ranked = rank(legal_spaces(problem, target, narrowed=narrowed), target.typical)
            config = ranked[place].config
            digest = builder.kernel_hash(config, target.capability) if hashed else "0" * 32
            axes = config.values("axis", "launch")
            return KernelRecord(config.family, config.key, axes, config.kernel_name, digest)

        for problem, time_us in times_us.items():
            study = store.study(problem, environment, roofline_us=1.0)
            if wrong is not None:
                study.add_trial({}, {}, kernel(problem, wrong), Result(Status.WRONG_RESULT, "no"))
            result = Result(Status.OK, samples_us=(float(time_us),) * 3, error=1e-3)
            study.add_trial({}, {}, kernel(problem, place), result)
            count = len(study.history.screened)
            study.add_final(Final(count, (count - 1,), Comparison((result,), "cublas", result)))
    return folder
