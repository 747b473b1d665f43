"""`Plan`: the kernel for one problem, launched on the caller's output and workspace."""

import math
import sys
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tiletune.errors import TiletuneError
from tiletune.formats.abi import Arguments, Product
from tiletune.serving import library
from tiletune.serving.arrays import Form, current_stream, describe, is_torch_tensor, packed_strides
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.operands import Operand, operands_of, packed_operands_of
from tiletune.serving.packed_weights import PackedWeights
from tiletune.space.problem import Problem

Out = TypeVar("Out")

_WORKSPACE_ALIGNMENT = 256
_MOST_FORMS = 64
_MAY_BE_OUT = ("c", "x")  # each element of these is read before its place is written


class Plan:
    """A kernel that is ready to launch for one problem. Get one from `Table.prepare`.

    Attributes:
        problem: What it computes.
        device: The number of its GPU.
        kernel: The kernel's name, as a profiler shows it.
        faster_vendor: The cuBLAS routine that was timed faster on this problem, or None.
        workspace_bytes: The least size of a call's `workspace`.
    """

    def __init__(
        self, dispatcher: Dispatcher, problem: Problem, device: int, found: library.Plan
    ) -> None:
        self.problem, self.device = problem, device
        self.kernel, self.faster_vendor = found.kernel, found.faster_vendor
        self._dispatcher, self._address, self._place = dispatcher, found.address, f"cuda:{device}"
        self._checked: dict[Hashable, bytes] = {}
        self._operands = self._unquantized = operands_of(problem)
        self._with_packed = packed_operands_of(problem) | self._operands
        if problem.scales == "block" and problem.kind != "moe":
            a = self._operands["a"]
            wide = replace(a, tensor=replace(a.tensor, element=problem.numerics.output))
            self._unquantized = self._operands | {"a": wide}
            del self._unquantized["scale_a"]
        self.workspace_bytes = max(
            dispatcher.library.workspace_bytes(found, self._packed_arguments(operands))
            for operands in (self._with_packed, self._unquantized)
        )

    def __call__(
        self,
        *arrays: Any,
        out: Out,
        workspace: Any = None,
        stream: int | None = None,
        **named: Any,
    ) -> Out:
        """Enqueues the kernel and returns `out`. It neither allocates GPU memory nor synchronises.

        Args:
            arrays, named: Those that the problem has of `a`, `b`, `scale_a`, `scale_b`, `offsets`,
                `bias` and `c`, in this order or by name. An expert layer's are as in `Table.moe`.
                4-bit weights are `PackedWeights`.
            workspace: A contiguous array of `workspace_bytes` or more, which no other stream uses.
            stream: The handle of a CUDA stream; by default the current one of `out`'s library.

        Raises:
            TiletuneError: The arrays are not those of the problem. Nothing was launched.
        """
        operands, given = self._bind(arrays, named, out)
        if self.problem.weight_format:
            operands, given = self._with_packed, self._with_packed_arrays(given)
        if stream is None:
            stream = current_stream(out, self.device)
        elif not isinstance(stream, int) or stream < 0:
            raise TiletuneError(
                f"stream is {stream!r}; give its handle, such as PyTorch's stream.cuda_stream or "
                f"CuPy's stream.ptr"
            )
        described = [_describe(name, given[name], stream) for name in operands]
        addresses, forms = zip(*described, strict=True)
        arguments = Arguments.from_buffer_copy(
            self._checked.get(forms) or self._check(operands, forms)
        )
        for operand, address in zip(operands.values(), addresses, strict=True):
            if address == addresses[-1] and operand.name not in ("out", *_MAY_BE_OUT):
                raise TiletuneError(f"out is {operand.name}, which the kernel reads; give another")
            setattr(operand.holder(arguments), operand.field, address)
        if self.workspace_bytes:
            arguments.workspace = self._workspace(workspace, stream)
        if status := self._dispatcher.library.launch(self._address, arguments, stream):
            self._dispatcher.library.check(status)
        self._dispatcher.counts["tiletune"] += 1
        return out

    def __repr__(self) -> str:
        return f"<Plan of {self.kernel} for {self.problem}>"

    def _bind(
        self, arrays: tuple[Any, ...], named: Mapping[str, Any], out: Any
    ) -> tuple[Mapping[str, Operand], Mapping[str, Any]]:
        """Names the arrays, and returns the operands that they are with them."""
        inputs = list(self._operands)[:-1]
        placed = dict(zip(inputs, arrays, strict=False))
        given = {name: x for name, x in {**placed, **named, "out": out}.items() if x is not None}
        if len(arrays) <= len(inputs) and placed.keys().isdisjoint(named):
            for operands in (self._operands, self._unquantized):
                if given.keys() == operands.keys():
                    return operands, given
        got = [*placed, *["one more"] * (len(arrays) - len(placed)), *named, "out"]
        got = [name for name in got if name in given or name == "one more"]
        raise TiletuneError(
            f"{self.problem} takes {', '.join(self._operands)}; this call has {', '.join(got)}"
        )

    def _with_packed_arrays(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Replaces packed weights by their words, scales and zero points."""
        arrays = dict(given)
        for name in ("w13", "w2") if self.problem.kind == "moe" else ("b",):
            weights, needed = given[name], self.problem.weight_format
            if not isinstance(weights, PackedWeights) or weights.format != needed:
                found = weights.format if isinstance(weights, PackedWeights) else "not packed"
                raise TiletuneError(
                    f"{name} is {found}; the plan's problem needs tiletune.pack's {needed} weights"
                )
            arrays[name], arrays[f"{name}.scales"], arrays[f"{name}.zeros"] = weights.arrays()
        return arrays

    def _check(self, operands: Mapping[str, Operand], forms: tuple[Form, ...]) -> bytes:
        """Checks a new combination of forms, and keeps its arguments for the next such call."""
        arguments = self._scalars()
        for operand, form in zip(operands.values(), forms, strict=True):
            self._require_device(operand.name, form)
            operand.set_strides(arguments, form)
        if len(self._checked) >= _MOST_FORMS:
            self._checked.clear()
        self._checked[forms] = checked = bytes(arguments)
        return checked

    def _workspace(self, workspace: Any, stream: int) -> int:
        if workspace is not None:
            address, form = _describe("workspace", workspace, stream)
            self._require_device("workspace", form)
            if (
                math.prod(form.shape) * form.element_bytes >= self.workspace_bytes
                and form.strides == packed_strides(form.shape)
                and address % _WORKSPACE_ALIGNMENT == 0
            ):
                return address
        raise TiletuneError(
            f"this plan needs workspace=, a contiguous array of at least {self.workspace_bytes:,} "
            f"bytes whose address is a multiple of {_WORKSPACE_ALIGNMENT}"
        )

    def _require_device(self, name: str, form: Form) -> None:
        if form.device != self._place:
            raise TiletuneError(
                f"{name} is on {form.device}, and the plan is for {self._place}; move it, or "
                f"prepare the plan with its GPU as device="
            )

    def _scalars(self) -> Arguments:
        one = self.problem.row_major
        return Arguments(Product(one.m, one.n, one.k, ldc=one.n), alpha=one.alpha, beta=one.beta)

    def _packed_arguments(self, operands: Mapping[str, Operand]) -> Arguments:
        """Stands for a call in asking for the workspace, which depends on the arrays it has."""
        arguments = self._scalars()
        for operand in operands.values():
            setattr(operand.holder(arguments), operand.field, _WORKSPACE_ALIGNMENT)
            if operand.field in ("a", "b", "d"):
                ld = operand.tensor.contiguous.of(operand.size)
                setattr(arguments.product, f"ld{operand.field}", ld)
        return arguments


def _describe(name: str, array: Any, stream: int) -> tuple[int, Form]:
    if not is_torch_tensor(array):
        if isinstance(array, PackedWeights):
            raise TiletuneError(
                f"{name} is packed; prepare a problem with weight_format={array.format!r}, and "
                f"give the packed weights as its weights"
            )
        return describe(name, array, stream)
    import tiletune.serving.pytorch.plan_tensors as plan_tensors

    return plan_tensors.describe(name, array)


def prepare(dispatcher: Dispatcher, problem: Problem, device: int | None) -> Plan | None:
    """Does what `Table.prepare` says."""
    if not isinstance(problem, Problem):
        raise TiletuneError(f"{problem!r} is no Problem; make one, as with Problem.gemm(m, n, k)")
    if problem.sizes:
        raise TiletuneError("a plan cannot run a list of sizes; use the bundle's C library")
    if device is None:
        torch = sys.modules.get("torch")
        device = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0
    if not isinstance(device, int) or device < 0:
        raise TiletuneError(f"device is {device!r}; give the number of a GPU, such as 0")
    if found := dispatcher.library.plan(problem, device):
        return Plan(dispatcher, problem, device, found)
    dispatcher.misses.counter(problem).calls += 1
    return None
