"""The binaries that were timed, from the cache or built anew, and their twins for the target."""

from collections.abc import Mapping, Sequence

from tiletune.codegen.artifact import Artifact
from tiletune.codegen.builder import Builder
from tiletune.codegen.cache import Cache
from tiletune.codegen.render import templates_hash
from tiletune.codegen.toolchain import Toolchain, find_toolchain
from tiletune.errors import TiletuneError
from tiletune.export.winners import Tuned
from tiletune.space.config import Config
from tiletune.studies.storage.resume import differences


def _timing_toolchain(tuned: Tuned) -> Toolchain:
    """The one that the run would choose now."""
    major = str(tuned.environment.get("driver", "")).partition(".")[0]
    return find_toolchain(tuned.timed_on, int(major) if major.isdecimal() else None)


def require_as_timed(tuned: Tuned, configs: Sequence[Config]) -> None:
    """A kernel's hash covers its source, the compilers and their flags.

    So an equal hash shows both that the cache's binary, or a new build, is what was timed, and
    that the templates still give its source.
    """
    timed = {timing.kernel: {timing.row["kernel_hash"]} for timing in reversed(tuned.timings)}
    for winner in tuned.winners:  # in a merged run, one kernel may have won as two builds
        timed[winner.kernel].add(winner.row["kernel_hash"])
    with Builder(_timing_toolchain(tuned), Cache()) as builder:
        for config in configs:
            if {builder.kernel_hash(config, tuned.timed_on)} != timed[config.kernel_name]:
                raise TiletuneError(
                    f"{config.kernel_name} cannot be had as it was timed: "
                    f"{_change(tuned.environment, builder.toolchain)}. {tuned.remedy}"
                )


def build_all(tuned: Tuned, configs: Sequence[Config]) -> dict[int, dict[str, Artifact]]:
    """By compute capability, and then by the kernel's name."""
    require_as_timed(tuned, configs)
    toolchain, target = _timing_toolchain(tuned), tuned.target.capability
    with Builder(toolchain, Cache()) as builder:
        built = {tuned.timed_on: _build(builder, configs, tuned.timed_on)}
    if target not in built:
        if target not in toolchain.nvcc.capabilities:
            toolchain = find_toolchain(target)
        with Builder(toolchain, Cache()) as builder:
            built[target] = _build(builder, configs, target)
    return built


def _build(builder: Builder, configs: Sequence[Config], capability: int) -> dict[str, Artifact]:
    artifacts = {}
    for future in builder.submit(configs, capability):
        built = future.result()
        if not isinstance(built, Artifact):
            raise TiletuneError(
                f"{built.name} does not build for sm{capability}: {built.message}; tune again "
                f"with a --space that leaves it out"
            )
        artifacts[built.name] = built
    return artifacts


def _change(then: Mapping[str, str], toolchain: Toolchain) -> str:
    now = toolchain.versions | {"templates": templates_hash()}
    return differences(then, now) or "NVRTC or CUTLASS's headers have changed"
