"""What a block takes of a multiprocessor."""

from tiletune.space import rules
from tiletune.space.families.cutlass2x.config import Cutlass2xConfig as Config
from tiletune.space.families.cutlass2x.tags import TAGS, TagOnly
from tiletune.space.rules import rule
from tiletune.space.target import REGISTERS_PER_SM, Target


@rule
def block_fits_a_multiprocessor(config: Config, target: Target) -> str | None:
    """CUTLASS sets no launch bounds, so a large block can want more registers than there are."""
    if config.threads > 1024:
        return f"needs {config.threads:,} threads; a block has 1,024 at most"
    if config.threads * min(config.registers, 255) > REGISTERS_PER_SM:
        return (
            f"{config.threads} threads of about {config.registers} registers exceed a "
            f"multiprocessor's {REGISTERS_PER_SM:,}; use 8 warps or fewer"
        )
    return None


@rule
def fits_shared_memory(config: Config, target: Target) -> str | None:
    """`SharedStorage` (gemm/threadblock/mma_base.h) is limited by the architecture.

    Where a fix changes a tag that stands for the architecture, the limits of both hold.
    """
    if isinstance(target, TagOnly) and TAGS[config.arch_tag].smem_bytes < target.smem_bytes:
        target = TAGS[config.arch_tag]
    return rules.fits_shared_memory.check(config, target)
