"""What an epilogue can do. Headers are in epilogue/collective/builders."""

from tiletune.space.families.cutlass3x.config import Cutlass3xConfig as Config
from tiletune.space.rules import rule
from tiletune.space.target import Target


@rule
def epilogue_can_store(config: Config, target: Target) -> str | None:
    """Subtiles must tile the output (sm90_, sm100_ and sm120_builder.inl)."""
    if config.store == "tma":
        obstacle = config.output.tma_obstacle()
        remedy = "" if config.arch_tag == "sm120" or config.fuses else "; use epilogue=nosmem"
        return obstacle and obstacle + remedy
    if config.arch_tag == "sm120":
        return "sm120 has only the TMA epilogue; use epilogue=tma"
    if config.arch_tag == "sm100" and config.tile_n > 64 and config.tile_n % 64:
        return f"tile_n is {config.tile_n}, and the nosmem epilogue stores 64 columns at a time"
    return None


@rule
def epilogue_can_fuse(config: Config, target: Target) -> str | None:
    """Without shared memory, only sm100's dense epilogue takes more than a LinearCombination."""
    if config.has_bias and config.problem == "grouped":
        return "a grouped kernel has no bias; use has_bias=false"
    visits = config.arch_tag == "sm100" and config.problem == "gemm"
    if config.fuses and config.store == "nosmem" and not visits:
        return "a bias, scales or an activation need epilogue=tma"
    return None
