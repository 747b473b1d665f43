"""A model's weight matrices, and their division among GPUs."""

from dataclasses import dataclass

from tiletune.errors import TiletuneError


@dataclass(frozen=True)
class Linear:
    """One GPU's part of a weight `[n,k]`, or of one for each of its experts.

    Attributes:
        layers: The layers that have it. The output head is in none.
        modules: The names that checkpoints give it within a layer.
    """

    name: str
    n: int
    k: int
    layers: tuple[int, ...]
    modules: tuple[str, ...]
    bias: bool = False
    experts: int | None = None
    rows_per_token: int = 1


@dataclass(frozen=True)
class Sharding:
    """The ranks of tensor parallelism and of expert parallelism."""

    tp: int = 1
    ep: int = 1

    def __post_init__(self) -> None:
        for name, ranks in vars(self).items():
            if ranks < 1:
                raise TiletuneError(f"--{name} is {ranks}; it must be 1 or more")

    def part(self, size: int, what: str) -> int:
        return _divide(size, what, "--tp", self.tp)

    def kv_heads(self, heads: int) -> int:
        """Once the ranks outnumber them, each rank has a copy of one."""
        return 1 if self.tp % heads == 0 else self.part(heads, "key-value heads")

    def experts(self, count: int) -> int:
        return _divide(count, "experts", "--ep", self.ep)


def _divide(size: int, what: str, option: str, ranks: int) -> int:
    if size % ranks:
        fitting = ", ".join(str(each) for each in range(1, 17) if size % each == 0)
        raise TiletuneError(
            f"{option} {ranks} does not divide the {size:,} {what}; use one that does: {fitting}"
        )
    return size // ranks
