"""GPUs that compute nothing, for any Python process that has this folder on its path.

Only the driver's description of a device, the rate probe and the bench are replaced. The command,
the compilers, the worker process, its lock and its time-outs are the real ones.

FAKE_GPUS: names, with commas between them.
FAKE_GPU_DRIVER: the driver's version, such as 12040.
FAKE_GPU_CAPABILITY: such as 107.
FAKE_GPU_SHARE: the part of its architecture's usual rates that the probe finds.
FAKE_GPU_LOG: a file that gets a line for each request that a GPU finishes.
FAKE_GPU_SECONDS: what a request takes.
FAKE_GPU_DEFECTS: such as `hang,crash`, for the first trials of a folder's life.
"""

import hashlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

NAMES = os.environ.get("FAKE_GPUS", "").split(",")
LOG = Path(os.environ.get("FAKE_GPU_LOG", os.devnull))
CAPABILITY = int(os.environ.get("FAKE_GPU_CAPABILITY", 90))
DRIVER = int(os.environ.get("FAKE_GPU_DRIVER", 13000))
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": CAPABILITY // 10,
    "COMPUTE_CAPABILITY_MINOR": CAPABILITY % 10,
    "MULTIPROCESSOR_COUNT": 132,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 232448,
    "L2_CACHE_SIZE": 50 << 20,
}


def call(function, *arguments):
    last = arguments[-1] if arguments else None
    match function:
        case "cuDeviceGetAttribute":
            return ATTRIBUTES.get(arguments[0].name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 0)
        case "cuDeviceGetName" | "cuDeviceGetPCIBusId":
            return NAMES[last].partition("#")[0].encode()
        case "cuDeviceGetUuid":  # what follows # tells GPUs of one model apart
            return SimpleNamespace(bytes=hashlib.sha256(NAMES[last].encode()).digest()[:16])
    answers = {"cuDeviceGetCount": len(NAMES), "cuDeviceTotalMem": 80 << 30}
    return (answers | {"cuDriverGetVersion": DRIVER}).get(function, last)


def run_probe(device):
    from tiletune.runner.rate_probe import measured_types

    share, hardware = float(os.environ.get("FAKE_GPU_SHARE", 0.97)), device.hardware
    return {each: share * hardware.flops_per_clock(each) for each in measured_types(hardware.arch)}


class Kernel:
    def __init__(self, artifact, options):
        assert all(Path(path).is_file() for path in (artifact.library, artifact.image) if path)
        self.identity = f"{artifact.name} {list(options)}"
        self.library = artifact.library


class Bench:
    def __init__(self, gpu, problem):
        self.gpu, self.problem = gpu, problem

    def trial(self, kernel, *control):
        for defect in filter(None, os.environ.get("FAKE_GPU_DEFECTS", "").split(",")):
            if not (mark := LOG.with_name(defect)).exists():
                mark.touch()
                if defect == "hang":
                    signal.pause()
                os.kill(os.getpid(), signal.SIGSEGV if defect == "crash" else signal.SIGKILL)
        return self._timed("trial", [kernel])[0]

    def compare(self, kernels, *rest):
        from tiletune.runner.result import Comparison

        results = self._timed("compare", kernels)
        return Comparison(tuple(results), "fake", results[0])

    def close(self):
        pass

    def _timed(self, request, kernels):
        from tiletune.runner.result import Result, Status

        start = time.time()
        time.sleep(float(os.environ.get("FAKE_GPU_SECONDS", 0)))
        entry = {"request": request, "gpu": NAMES[self.gpu.ordinal], "problem": str(self.problem)}
        entry |= {"kernel": kernels[0].identity, "library": kernels[0].library}
        with LOG.open("a") as log:
            print(json.dumps(entry | {"start": start, "end": time.time()}), file=log)
        times = (50 + 10 * random.Random(kernel.identity).random() for kernel in kernels)
        return [Result(Status.OK, samples_us=(us,) * 3, error=1e-3) for us in times]


if NAMES != [""] and "tiletune.codegen.nvrtc" not in sys.orig_argv:
    from tiletune.runner import device, rates

    device.call, rates.run_probe = call, run_probe
    if "tiletune.runner.process.server" in sys.orig_argv:
        from tiletune.runner import launch

        launch.Kernel = Kernel
        sys.modules["tiletune.runner.support.kernels"] = SimpleNamespace(compile_support=int)
        sys.modules["tiletune.runner.bench"] = SimpleNamespace(Bench=Bench, Gpu=lambda gpu: gpu)
    elif "FAKE_GPU_DEFECTS" in os.environ:
        from tiletune.runner.process import client

        client.TRIAL_TIMEOUT_S = 1.0
