"""A table whose "kernels" run on the CPU, from the same raw arguments that a launch gets.

Everything above the C library is the real code: problem inference, strides, pointers and packing.
"""

import ctypes
import itertools
from dataclasses import replace

import torch

from tiletune.serving.dispatcher import BY_NAME, OUTCOMES, Dispatcher
from tiletune.serving.library import Plan
from tiletune.serving.missed import Misses
from tiletune.serving.pytorch import eager
from tiletune.serving.pytorch.infer_problem import DTYPES
from tiletune.table import Table

_TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()}
_numbers = itertools.count()


def cpu_table(monkeypatch, problems=None):
    """Has a kernel for each of the problems at any m; by default, for every problem."""
    monkeypatch.setattr(eager, "KERNEL_DEVICE", "cpu")
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    return Table([each.to_row() for each in problems or ()], CpuDispatcher(problems))


def launches(table):
    """The problem of each launch so far."""
    return table._dispatcher.library.launched


class CpuDispatcher(Dispatcher):
    def __init__(self, problems):
        self.library = CpuLibrary(problems)
        self.calls, self.counts = {}, dict.fromkeys(OUTCOMES, 0)
        self.misses = Misses()
        self.name = f"cpu{next(_numbers)}"
        BY_NAME[self.name] = self


class CpuLibrary:
    def __init__(self, problems):
        self.tuned = None if problems is None else {replace(each, m=1) for each in problems}
        self.plans, self.launched = [], []
        self.handle = ctypes.c_void_p(), ctypes.pointer(ctypes.c_int())  # as unpicklable as a CDLL

    def plan(self, problem, device=None):
        if self.tuned is not None and replace(problem, m=1) not in self.tuned:
            return None
        self.plans.append(problem)
        return Plan(len(self.plans) - 1, "cpu", None)

    def workspace_bytes(self, plan, arguments):
        return 0

    def launch(self, plan, arguments, stream):
        problem, p = self.plans[plan], arguments.product
        assert (p.m, p.n, p.k) == (problem.m, problem.n, problem.k)
        assert bool(arguments.bias) == problem.bias
        self.launched.append(problem)
        dtype = _TORCH_DTYPES[problem.dtype]
        a = _matrix(p.a, p.m, p.k, p.lda, problem.layout[0], dtype).double()
        d = _matrix(p.d, p.m, p.n, p.ldd, "r", dtype).fill_(torch.nan)
        bias = _matrix(arguments.bias, 1, p.n, p.n, "r", dtype).double() if problem.bias else 0
        ends = [p.m]
        if problem.groups:
            ends = (ctypes.c_int32 * problem.groups).from_address(arguments.offsets)
        for expert, (start, end) in enumerate(itertools.pairwise([0, *ends])):
            address = p.b + expert * arguments.stride_b * dtype.itemsize
            b = _matrix(address, p.k, p.n, p.ldb, problem.layout[1], dtype).double()
            d[start:end] = a[start:end] @ b + bias
        return 0


def _matrix(address, rows, columns, ld, layout, dtype):
    if layout == "c":
        return _matrix(address, columns, rows, ld, "r", dtype).t()
    memory = (ctypes.c_char * (((rows - 1) * ld + columns) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided((rows, columns), (ld, 1))
