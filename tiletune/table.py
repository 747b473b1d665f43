"""`load` and `Table`: looking up the tuned kernel for a problem, and running it."""

from __future__ import annotations

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from tiletune.errors import TiletuneError
from tiletune.formats.fleet import each_gpu
from tiletune.formats.run_folder import find_table
from tiletune.formats.table_reading import read_winners
from tiletune.serving.bundle import check_bundle, is_bundle
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.local_gpu import require_same_gpu, rows_for_gpu
from tiletune.serving.packed_weights import PackedWeights
from tiletune.serving.plan import Plan, prepare
from tiletune.space.problem import Problem
from tiletune.space.workload import alignments

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from tiletune.integrations.transformers.result import SwapResult

Row = Mapping[str, Any]


class Table:
    """The best kernel for each tuned problem. Get one from `load`.

    A table that was loaded from a bundle also runs the kernels, on PyTorch tensors and PyTorch's
    current stream. A call that no kernel takes is passed to PyTorch's own operator.
    """

    def __init__(self, rows: Iterable[Row], dispatcher: Dispatcher | None = None) -> None:
        self._dispatcher = dispatcher
        self._rows: dict[Hashable, list[tuple[Problem, Row]]] = defaultdict(list)
        for row in rows:
            tuned = Problem.from_row(row)
            self._rows[_series(tuned)].append((tuned, MappingProxyType(dict(row))))

    def __len__(self) -> int:
        return sum(map(len, self._rows.values()))

    def lookup(self, problem: Problem) -> Row | None:
        """Returns the row that was tuned for the nearest m, as a mapping of columns, or None.

        Nearness is by ratio, and a tie goes to the larger m. The rest of the problem must be the
        same, apart from the values of alpha and of a beta other than 0. A row whose kernel may
        need a wider alignment than this m gives is passed over. Experts match whatever routing they
        were tuned on; at one m, the problem's own counts come first, then any recorded ones. A TRMM
        may differ in n too, and the nearest n comes first.
        """
        have = alignments(problem.row_major)
        usable = [
            (
                abs(math.log(tuned.n / problem.n)),
                abs(math.log(tuned.m / problem.m)),
                -tuned.m,
                _routing_rank(tuned, problem),
                index,
                row,
            )
            for index, (tuned, row) in enumerate(self._rows.get(_series(problem), ()))
            if all(need <= got for need, got in zip(alignments(tuned.row_major), have, strict=True))
        ]
        require_same_gpu([each[-1] for each in usable])
        return min(usable)[-1] if usable else None

    def prepare(self, problem: Problem, *, device: int | None = None) -> Plan | None:
        """Returns the kernel that will run for a problem, loaded and ready to call, or None.

        Unlike the methods below, a plan takes the caller's output and workspace, needs no PyTorch,
        and never falls back to it.

        Args:
            device: The number of the GPU; by default PyTorch's current one, or else 0.
        """
        return prepare(self._bundle(), problem, device)

    # PyTorch is optional, so each of these imports it; `from ... import` would take much longer.

    def linear(
        self, x: Tensor, weight: Tensor | PackedWeights, bias: Tensor | None = None
    ) -> Tensor:
        """Computes `torch.nn.functional.linear`. The weight may come from `pack`."""
        import tiletune.serving.pytorch.operators as operators

        if isinstance(weight, PackedWeights):
            tensors = (x, *weight.arrays(), bias)
            return operators.call(self._bundle(), "packed_linear", tensors, (weight.format,))
        return operators.call(self._bundle(), "linear", (x, weight, bias))

    def grouped_mm(self, x: Tensor, weights: Tensor | PackedWeights, offsets: Tensor) -> Tensor:
        """Computes `torch._grouped_mm` of x [m,k], weights [groups,k,n] and int32 row ends.

        Weights from `pack` are a stack [groups,n,k].
        """
        import tiletune.serving.pytorch.operators as operators

        if isinstance(weights, PackedWeights):
            tensors = (x, *weights.arrays(), offsets)
            return operators.call(self._bundle(), "packed_grouped_mm", tensors, (weights.format,))
        return operators.call(self._bundle(), "grouped_mm", (x, weights, offsets))

    def scaled_mm(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Tensor | None,
        scale_b: Tensor,
        bias: Tensor | None = None,
        *,
        out_dtype: torch.dtype | None = None,
        use_fast_accum: bool = False,
    ) -> Tensor:
        """Computes `torch._scaled_mm` of a [m,k] and b [k,n].

        Args:
            scale_a: A single one, [m,1], or [m,k/128] for blocks. With block scales, None has
                a bf16 or f16 `a` quantized first.
            scale_b: A single one, [1,n], or [k/128,n/128]. Counts of blocks are rounded up, and
                block scales may have any strides.
            out_dtype: bf16 or f16. The default is bf16, unless `a` is f16.
        """
        import tiletune.serving.pytorch.operators as operators

        if scale_a is None:
            operators.check_unquantized(a, b, scale_b)
        tensors = (a, b, scale_a, scale_b, bias)
        return operators.call(self._bundle(), "scaled_mm", tensors, (use_fast_accum, out_dtype))

    def scaled_grouped_mm(
        self,
        x: Tensor,
        weights: Tensor,
        scale_x: Tensor | None,
        scale_weights: Tensor,
        offsets: Tensor,
        *,
        out_dtype: torch.dtype | None = None,
        use_fast_accum: bool = False,
    ) -> Tensor:
        """Computes `torch._scaled_grouped_mm` of x [m,k] and weights [groups,k,n].

        Args:
            scale_x: A single one, [m], or [m,k/128] for blocks; or None, as in `scaled_mm`.
            scale_weights: [groups], [groups,n], or [groups,k/128,n/128].
            out_dtype: As in `scaled_mm`.
        """
        import tiletune.serving.pytorch.operators as operators

        if scale_x is None:
            operators.check_unquantized(x, weights, scale_weights)
        tensors, options = (
            (x, weights, scale_x, scale_weights, offsets),
            (use_fast_accum, out_dtype),
        )
        return operators.call(self._bundle(), "scaled_grouped_mm", tensors, options)

    def moe(
        self,
        x: Tensor,
        w13: Tensor | PackedWeights,
        w2: Tensor | PackedWeights,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        w13_scale: Tensor | None = None,
        w2_scale: Tensor | None = None,
        w13_bias: Tensor | None = None,
        w2_bias: Tensor | None = None,
        activation: str = "silu",
        use_fast_accum: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """Computes a whole mixture-of-experts layer: each token's weighted sum over its experts.

        Args:
            x: [tokens,hidden]. With fp8 weights it is bf16 or f16, and the layer quantizes it.
            w13: [experts,2*width,hidden]: the gate's rows, then the up projection's. With
                `swiglu_oai` they alternate.
            w2: [experts,hidden,width]. Both may come from `pack`, in one format.
            topk_ids: [tokens,top_k], int32 or int64. An id that is no expert's adds nothing.
            topk_weights: [tokens,top_k], of any float type; f32 needs no conversion.
            w13_scale, w2_scale: For fp8 weights [experts,n,k], they are [experts], [experts,n] or
                [experts,n/128,k/128], rounded up.
            w13_bias, w2_bias: [experts,n]; both or neither.
            activation: `silu`, `gelu`, `gelu_tanh` or gpt-oss's `swiglu_oai`.
            out: Receives the result, and is returned. It may be `x`.

        Raises:
            TiletuneError: The tensors do not make such a layer.
        """
        import tiletune.serving.pytorch.operators as operators

        tensors = (x, w13, w2, topk_ids, topk_weights, w13_scale, w2_scale, w13_bias, w2_bias)
        layer = operators.MoeCall(*tensors, activation, use_fast_accum)
        if isinstance(w13, PackedWeights) or isinstance(w2, PackedWeights):
            layer = layer.with_packed(w13, w2)
        return operators.call_moe(self._bundle(), layer, out)

    def trmm(
        self,
        a: Tensor,
        b: Tensor,
        *,
        side: str = "left",
        fill: str = "lower",
        diag: str = "nonunit",
        trans: bool = False,
        conj: bool = False,
        alpha: float = 1.0,
    ) -> Tensor:
        """Computes `alpha * op(a) @ b` or `alpha * b @ op(a)`, reading only a's triangle."""
        import tiletune.serving.pytorch.operators as operators

        operators.check_trmm(a, b, side, fill, diag)
        return operators.call(
            self._bundle(), "trmm", (a, b), (side, fill, diag, trans, conj, float(alpha))
        )

    def swap(self, model: nn.Module, *, join: bool = True) -> SwapResult:
        """Makes a Transformers model's tuned Linear and expert layers call this table.

        Call it once the model has its final device and dtype. A layer is swapped only if our
        version gives the same results as its own `forward`. One warning names whatever was tuned
        but not taken.

        Args:
            join: Run layers that share an input (q, k and v; gate and up; q_a and kv_a) as one
                product, where that was tuned.

        Returns:
            The names of the layers that changed, as a list that also says what was not taken.
        """
        from tiletune.integrations.transformers.swap import swap

        tuned = [problem for rows in self._rows.values() for problem, _ in rows]
        result = swap(self._bundle(), tuned, model, join)
        if result.left_alone or result.unused:
            warnings.warn(result.describe_not_taken(), stacklevel=2)
        return result

    def stats(self) -> dict[str, int]:
        """Counts the calls so far, by what computed them. A CUDA graph counts once, at capture.

        `tiletune` is the bundle's kernels. The others are PyTorch: `vendor` where cuBLAS was timed
        faster, `untuned` where the bundle has no kernel, and `unsuitable` for tensors that no
        kernel could take.
        """
        return dict(self._bundle().counts)

    def missed(self) -> list[Problem]:
        """Returns the problems that had no kernel so far, each with its calls as its `weight`.

        Sizes above 16 share a bucket with those nearest to the same power of two. `tune` takes the
        list, and `--shapes` reads the problems' `to_row()` as JSON.
        """
        return self._bundle().misses.problems()

    def _bundle(self) -> Dispatcher:
        if self._dispatcher is None:
            raise TiletuneError(
                "this table holds no kernels; run `tune export DIR --format bundle`, and load "
                "DIR/bundle"
            )
        return self._dispatcher


def _series(problem: Problem) -> Hashable:
    return problem.signature if problem.kind == "trmm" else problem.series


def _routing_rank(tuned: Problem, asked: Problem) -> tuple[bool, bool]:
    return not tuned.expert_counts, tuned.expert_counts != asked.expert_counts


def load(
    path: str | os.PathLike[str], *, allow_predicted: bool = False, device: str | None = None
) -> Table:
    """Opens a bundle. Also opens a `best.parquet` or a run's folder, for look-ups only.

    A bundle is executable code, and loading it runs some: load only one that you trust.

    Args:
        allow_predicted: Accept the table of a run without a GPU, whose kernels never ran.
        device: In results for several GPU models, the one whose rows `lookup` gives, by a part of
            its name. The default is the GPU that is here. A call always runs its own GPU's kernel.

    Raises:
        TiletuneError: It is missing, damaged, too new, not measured, or for other GPUs than these.
    """
    path = Path(path)
    if is_bundle(path):
        check_bundle(path)
        rows = read_winners(find_table(path)).to_pylist()
        return Table(rows_for_gpu(rows, device), Dispatcher(path))
    files = [find_table(part) for part in each_gpu(path)]
    rows = [row for file in files for row in read_winners(file).to_pylist()]
    # A bundle's own table lacks a time where a smaller set of kernels left the winner out.
    if not allow_predicted and not all(row["device"] for row in rows):
        raise TiletuneError(
            f"{files[0]} holds the cost model's guesses, which were never run or verified; tune on "
            f"a GPU, or pass allow_predicted=True"
        )
    return Table(rows_for_gpu(rows, device))
