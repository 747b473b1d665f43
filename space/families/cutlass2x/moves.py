"""The changes from which a fix of a `cutlass2x` configuration is made."""

import itertools
from collections.abc import Iterator

from tiletune.space.check.fixes import POWERS, Move, choices, numbers, operand_moves, resize_cost
from tiletune.space.families.cutlass2x.config import WrittenConfig
from tiletune.space.families.cutlass2x.instructions import instructions
from tiletune.space.families.cutlass2x.tags import TAGS, TagOnly
from tiletune.space.target import Target


def moves(config: WrittenConfig, target: Target) -> Iterator[Move]:
    for side in "mnk":
        yield from _side_moves(config, side)
    for move in numbers(config, "stages", range(1, min(max(config.stages, 4), 12))):
        rounds = config.changed(move.changes).rounds_to_f16  # which changes the results
        yield Move(4, "rounding", {**move.changes, "math": config.math}) if rounds else move
    yield from _instruction_moves(config, target)
    yield from choices(config, "written_operator", [config.operator], 1)
    yield from choices(config, "epilogue_c", [config.dtype_c], 1)
    yield from choices(config, "epilogue_acc", [config.dtype_acc], 1)
    yield from choices(config, "math", ["plain"], 3)
    for key in ("exchange", "stream_k", "conj", "has_scales"):
        yield from choices(config, key, [False], 1)
    if config.op_class != "tensorop":
        yield from choices(config, "op_class", ["tensorop"], 5)
    yield from operand_moves(config)

    # A tag that is all we know of the GPU is changed last, and only to one that has the type.
    shapes = instructions("mma", config.dtype_a) if config.op_class == "tensorop" else {}
    first = min(shapes.values(), default=0)
    cost = 8 if isinstance(target, TagOnly) and target.capability < 80 else 1.5
    yield from choices(config, "arch_tag", ["sm89" if first == 89 else "sm80"], cost)
    if config.is_complex and config.core == "simt":
        yield from choices(config, "arch_tag", ["sm50"], 2)


def _side_moves(config: WrittenConfig, side: str) -> Iterator[Move]:
    """Change the tile and the warp along one side together, since one must divide the other."""
    keys = f"tile_{side}", f"warp_{side}"
    old_tile, old_warp = (getattr(config, key) for key in keys)
    tiles, warps = (POWERS[2:8], POWERS[2:8]) if side == "k" else (POWERS[3:], POWERS[3:8])
    for tile in sorted({old_tile, *tiles}):
        for warp in sorted({old_warp, *warps}):
            counts = (1, 2) if side == "k" and warp != old_warp else (1, 2, 4, 8)
            if (tile, warp) != (old_tile, old_warp) and tile / warp in counts:
                cost = 1.05 * resize_cost(old_tile, tile) + resize_cost(old_warp, warp)
                yield Move(min(cost, cost / 2 + 1), side, {keys[0]: tile, keys[1]: warp})


def _instruction_moves(config: WrittenConfig, target: Target) -> Iterator[Move]:
    """Offer the architecture's instructions, widest first, or else the next architecture's."""
    dtypes = [config.dtype_a, *["f16"] * config.rounds_to_f16]
    for core, dtype in itertools.product(dict.fromkeys([config.core, "mma"]), dtypes):
        oldest = min(instructions(core, dtype).values(), default=0)
        shapes = instructions(core, dtype, max(oldest, target.capability))
        for rank, (m, n, k) in enumerate(reversed(shapes)):
            changes = {"instruction_m": m, "instruction_n": n, "instruction_k": k}
            yield Move(0.9 + rank / 100, "instruction", changes)


def gpu_note(config: WrittenConfig, target: Target) -> str | None:
    """Say what a legal kernel needs of a GPU, beyond what its ArchTag suggests."""
    dtype = "f16" if config.rounds_to_f16 else config.dtype_a
    first = instructions(config.core, dtype)[config.instruction]
    if first > TAGS[config.arch_tag].capability and isinstance(target, TagOnly):
        return f"it needs a GPU of sm{first} or later; a tag does not limit the instruction"
    if config.rounds_to_f16:
        return "with 2 stages CUTLASS rounds f32 operands to f16; use 3 to keep tf32's range"
    return None
