"""What a run is for and where it happens: the target, the GPU if any, and the toolchain."""

import json
from dataclasses import asdict, dataclass, replace

from tiletune.codegen.render import templates_hash
from tiletune.codegen.toolchain import Toolchain, find_toolchain
from tiletune.errors import TiletuneError
from tiletune.runner import cublas
from tiletune.runner.device import Device, NoDevice, find_device
from tiletune.runner.placement import footprint_bytes
from tiletune.space.problem import Problem
from tiletune.space.target import TARGETS, Hardware, Target, find_target

ARCH_WITHOUT_GPU = "sm80"


@dataclass(frozen=True)
class Machine:
    """Without a `device`, `absence` says why there is none."""

    target: Target
    device: Device | None
    absence: str | None = None

    @property
    def hardware(self) -> Hardware:
        """What the cost model predicts for."""
        return self.device.hardware if self.device else self.target.typical

    def toolchain(self) -> Toolchain:
        """For the GPU here, since a binary runs on one generation only; or else for the target."""
        if self.device is None:
            return find_toolchain(self.target.capability)
        return find_toolchain(self.device.capability, self.device.driver_version // 1000)

    def environment(self, toolchain: Toolchain) -> dict[str, str]:
        """Everything that a time depends on."""
        described = {"arch": self.target.arch, **toolchain.versions, "templates": templates_hash()}
        if self.device is None:
            return described
        live = {"device": self.device.name, "driver": self.device.driver}
        live["hardware"] = json.dumps(asdict(self.hardware))  # a replay's cost model needs it
        return described | live | {"cublas": cublas.version()}

    def require_memory(self, problem: Problem) -> None:
        if self.device is None:
            return
        needed = footprint_bytes(problem.row_major, self.hardware.l2_bytes)
        if needed > self.device.memory_bytes:
            raise TiletuneError(
                f"{problem} needs {needed / 2**30:,.1f} GiB for its operands and reference; the "
                f"{self.device.name} has {self.device.memory_bytes / 2**30:,.1f}. "
                f"Tune a smaller shape"
            )


def find_machine(arch: str = "auto", require_gpu: bool = False) -> Machine:
    named = None if arch == "auto" else find_target(arch)
    try:
        device = find_device()
    except NoDevice as absence:
        if require_gpu:
            raise TiletuneError(
                f"a GPU is required, but {absence}; run `tune doctor`, or leave out --require-gpu"
            ) from None
        return Machine(named or TARGETS[ARCH_WITHOUT_GPU], None, str(absence))
    target = named or TARGETS[device.hardware.arch]
    if target.capability > device.capability:
        raise TiletuneError(
            f"{target.arch} is newer than this {device.name} (sm{device.capability}), which "
            f"cannot run its kernels; use --arch {device.hardware.arch} or older. To rank "
            f"{target.arch} kernels without timing them, set CUDA_VISIBLE_DEVICES to nothing"
        )
    # A kernel must fit where it is timed as well as where it will run.
    smem_bytes = min(target.smem_bytes, device.smem_bytes)
    return Machine(replace(target, smem_bytes=smem_bytes, timed_on=device.capability), device)
