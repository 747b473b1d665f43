"""A model's weight matrices, and their division among GPUs."""

from dataclasses import dataclass, replace
from typing import Literal

from tiletune.errors import TiletuneError

# The extent that tensor parallelism divides. With "none", every rank has the whole matrix.
Split = Literal["n", "k", "none", "unknown"]

SPLITS: dict[str, Split] = {
    **dict.fromkeys(("q", "k", "v", "qkv", "q_b", "kv_b", "gate", "up", "gate_up", "lm_head"), "n"),
    **dict.fromkeys(("o", "down"), "k"),
    **dict.fromkeys(("q_a", "kv_a"), "none"),
}


@dataclass(frozen=True)
class Linear:
    """A weight that turns k features into n, or a stack of such weights.

    Attributes:
        path: Its module in Transformers, such as `model.layers.0.self_attn.q_proj`.
        role: A key of `SPLITS`, or else a short name for it.
        transposed: Whether it is stored as `[k,n]`, not as `[n,k]`.
        experts, top_k: The number of routed experts, and how many of them a token goes to.
        activation: Of the gate and up weights of routed experts, if a `moe` problem has it.
        batch: The number of stacked weights that every token goes through.
        heads: The attention heads, which must stay whole when they are divided.
        kv_rows, kv_heads: The part of n that belongs to key-value heads, and their number.
    """

    path: str
    role: str
    n: int
    k: int
    split: Split
    bias: bool = False
    transposed: bool = False
    experts: int | None = None
    top_k: int = 1
    activation: str | None = None
    batch: int = 1
    heads: int | None = None
    kv_rows: int = 0
    kv_heads: int = 1

    @property
    def flops(self) -> int:
        """The operations for one token."""
        return 2 * self.n * self.k * self.top_k * self.batch


@dataclass(frozen=True)
class Sharding:
    """The ranks of tensor parallelism and of expert parallelism."""

    tp: int = 1
    ep: int = 1

    def __post_init__(self) -> None:
        for name, ranks in vars(self).items():
            if ranks < 1:
                raise TiletuneError(f"--{name} is {ranks}; it must be 1 or more")

    def shard(self, linear: Linear) -> Linear | None:
        """One rank's part of a weight, as vLLM divides it. None if that is not known."""
        if linear.experts and self.ep > 1:  # each expert stays whole
            return replace(linear, experts=_divide(linear.experts, "experts", "--ep", self.ep))
        if self.tp == 1 or linear.split == "none":
            return linear
        if linear.split == "unknown":
            return None
        if linear.role == "lm_head":  # engines pad the vocabulary
            return replace(linear, n=-(-linear.n // self.tp))
        if linear.heads:
            self._part(linear.heads, "attention heads")
        if linear.split == "k":
            return replace(linear, k=self._part(linear.k, f"columns of {linear.role}"))
        halves = 2 if linear.role == "gate_up" else 1
        n = halves * self._part((linear.n - linear.kv_rows) // halves, f"rows of {linear.role}")
        copied = self.tp % linear.kv_heads == 0  # once ranks outnumber KV heads, each has one
        kv_heads = 1 if copied else self._part(linear.kv_heads, "key-value heads")
        return replace(linear, n=n + linear.kv_rows // linear.kv_heads * kv_heads)

    def _part(self, size: int, what: str) -> int:
        return _divide(size, what, "--tp", self.tp)


def _divide(size: int, what: str, option: str, ranks: int) -> int:
    if size % ranks:
        fitting = ", ".join(str(each) for each in range(1, 17) if size % each == 0)
        raise TiletuneError(
            f"{option} {ranks} does not divide the {size:,} {what}; use one that does: {fitting}"
        )
    return size // ranks
