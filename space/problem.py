"""What to compute."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.space.dtypes import DTYPES, STORED
from tiletune.space.numerics import SCALINGS, Numerics, OperandFormat
from tiletune.space.problem_fields import (
    KINDS,
    LAYER_DTYPES,
    LAYER_SCALES,
    LAYOUTS,
    MAX_EXTENT,
    MOST_TOP_K,
    OUT_DTYPES,
    PRODUCT_KINDS,
    ROUTINGS,
    SCALES,
    TRIANGLE_CHOICES,
    check_combination,
    group_size,
    normal_fields,
)
from tiletune.space.tensors import Fusion, Size, Tensor, layer_tensors, product_tensors
from tiletune.space.weight_formats import WEIGHT_FORMATS

__all__ = [
    "KINDS",
    "LAYER_DTYPES",
    "LAYER_SCALES",
    "LAYOUTS",
    "LAYOUT_NAMES",
    "MAX_EXTENT",
    "MOST_TOP_K",
    "OUT_DTYPES",
    "PRODUCT_KINDS",
    "ROUTINGS",
    "SCALES",
    "TRIANGLE_CHOICES",
    "Problem",
    "Size",
]

LAYOUT_NAMES = {"r": "row", "c": "col"}

_JSON_COLUMNS = ("sizes", "expert_counts")
_OPPOSITE = {
    "r": "c",
    "c": "r",
    "left": "right",
    "right": "left",
    "lower": "upper",
    "upper": "lower",
}


@dataclass(frozen=True)
class Problem:
    """`D[m,n] = alpha * A[m,k] B[k,n] + beta * C + bias`, its grouped or triangular form, or a
    whole mixture-of-experts layer.

    Build one with `gemm`, `experts`, `grouped`, `trmm` or `moe`; each takes the attributes below
    that apply to it as keywords. An impossible problem raises `TiletuneError`.

    Attributes:
        dtype: The element type of every operand; but C, D and the bias are bf16 with fp8, and
            s32 with s8.
        layout: `r` (row-major) or `c` for A, then for B; `rc` is a Linear layer. A third letter
            `c` makes C and D column-major.
        batch: Independent products of the same size (gemm).
        alpha, beta: Real numbers, also with a complex type; whole numbers with s8.
        bias: Whether a vector of n elements is added to every row (gemm), or each expert has
            one for each of its products (moe).
        groups: The number of experts, or of `sizes` (grouped, moe).
        sizes: The (m, n, k) of each group. Then m is their sum, and n and k the largest.
        side, fill, diag, trans: As in BLAS (trmm). A is the triangular matrix on either side.
        conj: Whether A is conjugated (trmm); with `trans`, it is BLAS's `C`. As there, it means
            nothing for a real type.
        scales: How an fp8 product is scaled, by f32 factors: `tensor` has one for A and one for
            B (for each expert); `row`, the default, has one for each row of A and column of B.
            `row_tensor` and `tensor_row` mix the two, A's first. `block` has one for each 1x128 of
            A and each 128x128 of B.
        fast_accum: Whether fp8 sums may stay in the tensor cores, which keep about 14 bits.
        expert_counts: Up to three records of the rows that each expert received (experts). They
            replace the synthetic routings; one whose sum is not m gives the experts' popularity.
        out_dtype: `f16` makes an fp8 problem's C, D and bias f16. None is bf16.
        top_k: The experts that each token goes to (moe).
        activation: `silu`, the default, `gelu`, `gelu_tanh`, or gpt-oss's `swiglu_oai`, whose gate
            and up weights alternate row by row (moe).
        weight_format: B is stored in 4 bits, and widened to `dtype`, which is bf16 or f16.
            `int4g128`, `int4g64` and `int4g32` have a scale for each group of so many along k;
            `uint4g128` and so on a zero point too. `mxfp4` is e2m1 with an e8m0 scale for each 32.
        name: A label for tables. It takes no part in comparisons.
        weight: How often the problem occurs. It takes no part in comparisons either.
    """

    kind: str
    m: int
    n: int
    k: int
    _: KW_ONLY
    dtype: str = "bf16"
    layout: str = "rc"
    batch: int = 1
    alpha: float = 1.0
    beta: float = 0.0
    bias: bool = False
    groups: int | None = None
    sizes: tuple[Size, ...] = ()
    side: str | None = None
    fill: str | None = None
    diag: str | None = None
    trans: bool = False
    conj: bool = False
    scales: str | None = None
    fast_accum: bool = False
    expert_counts: tuple[tuple[int, ...], ...] = ()
    out_dtype: str | None = None
    top_k: int | None = None
    activation: str | None = None
    weight_format: str | None = None
    name: str | None = field(default=None, compare=False)
    weight: float = field(default=1.0, compare=False)

    @classmethod
    def gemm(cls, m: int, n: int, k: int, **options: Any) -> Problem:
        """A dense product."""
        return cls("gemm", m, n, k, **options)

    @classmethod
    def experts(cls, m: int, n: int, k: int, groups: int, **options: Any) -> Problem:
        """m rows in all, shared among `groups` weight matrices by offsets on the device."""
        return cls("grouped", m, n, k, groups=groups, **options)

    @classmethod
    def grouped(cls, sizes: Iterable[Size], **options: Any) -> Problem:
        """A list of unrelated (m, n, k), computed by one kernel."""
        listed = tuple(map(group_size, sizes))
        if not listed:
            raise TiletuneError("a grouped problem needs at least one (m, n, k)")
        ms, ns, ks = zip(*listed, strict=True)
        return cls(
            "grouped", sum(ms), max(ns), max(ks), groups=len(listed), sizes=listed, **options
        )

    @classmethod
    def trmm(cls, m: int, n: int, **options: Any) -> Problem:
        """`alpha * op(A) B` or `alpha * B op(A)`; by default f32, `rr`, left, lower, non-unit."""
        options = {"dtype": "f32", "layout": "rr", **options}
        return cls("trmm", m, n, n if options.get("side") == "right" else m, **options)

    @classmethod
    def moe(
        cls, tokens: int, hidden: int, width: int, experts: int, top_k: int, **options: Any
    ) -> Problem:
        """A whole expert layer, from hidden states, expert ids and routing weights.

        Its m is `tokens`, n is `width` and k is `hidden`. With e4m3, the layer quantizes the hidden
        states and the activations itself, as `scales` says of A.
        """
        return cls("moe", tokens, width, hidden, groups=experts, top_k=top_k, **options)

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Problem:
        """The problem of a table's row."""
        values = {f.name: row[f.name] for f in fields(cls) if row.get(f.name) is not None}
        values |= {key: json.loads(values.get(key, "[]")) for key in _JSON_COLUMNS}
        return cls(row["problem"], **values)

    def to_row(self) -> dict[str, Any]:
        """The problem as flat columns."""
        row = {f.name: getattr(self, f.name) for f in fields(self)}
        for key in _JSON_COLUMNS:
            row[key] = json.dumps(row[key], separators=(",", ":")) if row[key] else None
        return {"problem": row.pop("kind"), **row}

    def __post_init__(self) -> None:
        vars(self).update(normal_fields(self))
        check_combination(self)

    @property
    def has_experts(self) -> bool:
        """Whether the groups share n and k, with their rows known only on the device."""
        return self.kind == "grouped" and not self.sizes

    @cached_property
    def row_major(self) -> Problem:
        """The same computation on the same memory, with a row-major output and no `trans`.

        Families and the runner see only this form.
        """
        a, b = self.layout[0], self.layout[1]
        transposed = len(self.layout) == 3
        if self.kind != "trmm":
            if not transposed:
                return self
            layout = _OPPOSITE[b] + _OPPOSITE[a]
            if self.sizes:
                sizes = tuple((n, m, k) for m, n, k in self.sizes)
                shape = Problem.grouped(sizes)
                return replace(self, m=shape.m, n=shape.n, sizes=sizes, layout=layout)
            return replace(self, m=self.n, n=self.m, layout=layout)
        m, n, side, fill = self.m, self.n, str(self.side), str(self.fill)
        if self.trans != transposed:
            a, fill = _OPPOSITE[a], _OPPOSITE[fill]
        if transposed:
            m, n, b, side = n, m, _OPPOSITE[b], _OPPOSITE[side]
        return replace(self, m=m, n=n, layout=a + b, side=side, fill=fill, trans=False)

    @property
    def factor_layouts(self) -> tuple[str, str]:
        """The layouts of the left [m,k] and the right [k,n] factor."""
        a, b = self.layout[0], self.layout[1]
        return (b, a) if self.side == "right" else (a, b)

    @cached_property
    def numerics(self) -> Numerics:
        """The format of each operand, and the types of the products, the sums and the output."""
        dtype = DTYPES[self.dtype]
        scalings = SCALINGS[self.scales] if self.scales else (None, None)
        a, b = (OperandFormat(STORED[dtype.storage], scaling) for scaling in scalings)
        if self.weight_format:
            b = replace(b, packed=WEIGHT_FORMATS[self.weight_format])
        sums, output = STORED[dtype.accumulator], STORED[self.out_dtype or dtype.output]
        return Numerics(a, b, dtype, sums, output, self.fast_accum)

    @property
    def fusion(self) -> Fusion:
        """What the kernel does besides multiplying."""
        return Fusion(self.bias, self.beta != 0, self.activation, self.top_k or 1)

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """What the row-major form of the problem reads and writes."""
        if self.kind == "moe":
            return layer_tensors(self.numerics, self.fusion, self.groups or 1)
        one = self.row_major
        experts = one.groups if one.has_experts else None
        return product_tensors(one.numerics, one.fusion, one.factor_layouts, one.batch, experts)

    @cached_property
    def features(self) -> tuple[str, ...]:
        """A word for each thing that its kernel must do, beyond its kind, type and layout.

        Families list the words that they serve, and a bundle's flags stand for them.
        """
        words = (
            self.bias and "bias",
            self.beta != 0 and "beta",
            *(self.side, self.fill, self.diag),
            self.trans and "trans",
            self.conj and "conj",
            self.scales and f"{self.scales}_scales",
            self.fast_accum and "fast_accum",
            self.out_dtype and f"{self.out_dtype}_output",
            self.activation,
            self.weight_format and f"{self.weight_format}_weights",
        )
        return tuple(word for word in words if word)

    @cached_property
    def signature(self) -> str:
        """A C identifier that says all but the sizes, the routing and the values of the scalars."""
        counts = {
            f"{self.groups}experts": self.groups and not self.sizes,
            f"top{self.top_k}": self.top_k,
            f"{self.groups}sizes": self.sizes,
            f"batch{self.batch}": self.batch > 1,
        }
        shown = (word for word, applies in counts.items() if applies)
        return "_".join([self.kind, self.dtype, self.layout, *shown, *self.features])

    @property
    def series(self) -> Hashable:
        """Equal for the problems that differ at most in m, the routing and the scalars' values."""
        return self.signature, self.n, None if self.side == "left" else self.k, self.sizes

    @property
    def flops(self) -> int:
        """Useful real operations: four times as many if complex, and none for a zero triangle."""
        each = 2 * DTYPES[self.dtype].parts ** 2
        if self.sizes:
            return each * sum(m * n * k for m, n, k in self.sizes)
        if self.kind == "moe":
            return each * 3 * self.m * min(self.top_k or 1, self.groups or 1) * self.n * self.k
        if self.kind == "trmm":
            return each * self.m * self.n * (self.k + 1) // 2
        return each * self.batch * self.m * self.n * self.k

    def __hash__(self) -> int:  # cost models look problems up for each of thousands of kernels
        return hash((self.m, self.n, self.k, self.groups, self.dtype))

    def __str__(self) -> str:
        shape = f"{self.m}x{self.n}x{self.k}"
        if self.kind == "trmm":
            shape = f"{self.m}x{self.n} {self.side} {self.fill}"
        elif self.sizes:
            shape = f"{self.groups} sizes within {shape}"
        notes = {
            f"{self.groups} experts": self.groups and not self.sizes,
            f"top {self.top_k}": self.top_k,
            str(self.activation): self.activation,
            "recorded routing": self.expert_counts,
            f"batch {self.batch}": self.batch != 1,
            f"alpha {self.alpha:g}": self.alpha != 1,
            f"beta {self.beta:g}": self.beta != 0,
            "bias": self.bias,
            "unit": self.diag == "unit",
            "trans": self.trans,
            "conj": self.conj,
            f"{self.scales} scales": self.scales,
            "fast accumulation": self.fast_accum,
            f"{self.out_dtype} output": self.out_dtype,
            f"{self.weight_format} weights": self.weight_format,
        }
        shown = [note for note, applies in notes.items() if applies]
        return ", ".join([f"{self.kind} {shape} {self.dtype} {self.layout}", *shown])
