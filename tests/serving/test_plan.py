"""Plans, with kernels that run on the CPU from the raw arguments of a launch."""

import itertools

import pytest

from tiletune import Problem, TiletuneError
from tiletune.serving import arrays

torch = pytest.importorskip("torch")

from cpu_bundle import launches  # noqa: E402
from cpu_layers import _view, layer_table  # noqa: E402
from layer_samples import assert_near, other_order  # noqa: E402
from plan_samples import BLOCK, Exported, plan_call  # noqa: E402

GEMM = Problem.gemm(6, 8, 16, dtype="f32", bias=True)
PROBLEMS = [
    GEMM,
    Problem.gemm(1, 1, 16, dtype="f32"),
    Problem.gemm(6, 8, 16, dtype="f32", layout="cr", batch=3, alpha=2, beta=-1),
    Problem.gemm(6, 8, 16, dtype="f32", layout="rrc", beta=1),
    BLOCK,
    Problem.gemm(1, 16, 128, dtype="e4m3", scales="block"),
    Problem.gemm(6, 16, 32, dtype="e4m3", scales="row_tensor", out_dtype="f16", bias=True),
    Problem.experts(9, 16, 32, 3, dtype="e4m3"),
    Problem.experts(9, 144, 384, 3, dtype="e4m3", scales="block"),
    Problem.moe(5, 32, 16, 4, 2, bias=True),
    Problem.moe(5, 32, 16, 1, 1, dtype="e4m3"),
    Problem.moe(5, 384, 128, 2, 2, dtype="e4m3", scales="block"),
]


@pytest.fixture
def table(monkeypatch):
    table = layer_table(monkeypatch)
    library = table._dispatcher.library
    others = library.launch

    def launch(plan, call, stream):
        problem, library.last = library.plans[plan], (call.workspace, stream)
        if problem.dtype != "f32":
            return others(plan, call, stream)
        library.launched.append(problem)
        return launch_in_f32(problem.row_major, call)

    library.launch = launch
    return table


def launch_in_f32(problem, call):
    p = call.product

    def matrix(name, rows, columns, layout):
        ld, stride = getattr(p, f"ld{name}"), getattr(call, f"stride_{name}")
        strides = (stride, ld, 1) if layout == "r" else (stride, 1, ld)
        return _view(getattr(p, name), (problem.batch, rows, columns), strides, torch.float32)

    of_a, of_b = problem.factor_layouts
    a, b = matrix("a", p.m, p.k, of_a), matrix("b", p.k, p.n, of_b)
    triangle = torch.tril if problem.fill == "lower" else torch.triu
    a, b = (
        triangle(a) if problem.side == "left" else a,
        triangle(b) if problem.side == "right" else b,
    )
    result = call.alpha * a @ b + (call.beta and call.beta * matrix("c", p.m, p.n, "r"))
    result += _view(call.bias, (p.n,), (1,), torch.float32) if call.bias else 0
    matrix("d", p.m, p.n, "r").copy_(result)
    return 0


def on_cpu(table, problem):
    plan = table.prepare(problem)
    plan._place = "cpu"
    return plan


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_tensors_and_dlpack_arrays_give_the_result(table, problem):
    plan, (given, out, expected) = on_cpu(table, problem), plan_call(problem, "cpu")
    assert plan(*given.values(), out=out) is out
    assert_near(out, expected, 6e-3)
    exported = {name: Exported(each) for name, each in given.items()}
    plan(**exported, out=Exported(out.zero_()), stream=0)
    assert_near(out, expected, 6e-3)
    assert table.stats()["tiletune"] == 2


def test_a_trmm_takes_blas_arguments_in_every_layout(table):
    layouts = map("".join, itertools.product("rc", repeat=3))
    for layout, side, trans in itertools.product(layouts, ("left", "right"), (False, True)):
        problem = Problem.trmm(4, 6, layout=layout, side=side, trans=trans, alpha=2)
        given, out, expected = plan_call(problem, "cpu")
        assert_near(on_cpu(table, problem)(**given, out=out), expected, 1e-5)


def test_block_scales_take_any_strides_or_quantize(table):
    plan, (given, out, expected) = on_cpu(table, BLOCK), plan_call(BLOCK, "cpu")
    a, b, scale_a, scale_b = given.values()
    assert_near(plan(a, b, other_order(scale_a), scale_b.contiguous(), out=out), expected, 6e-3)
    wide = (a.float() * scale_a.repeat_interleave(128, 1)).bfloat16()
    assert_near(plan(wide, b, None, scale_b, out=out.zero_()), expected, 6e-3)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (
            lambda c: {"a": c["a"][:5]},
            r"a is \[5, 16\] f32; the plan's problem needs \[6, 16\] f32",
        ),
        (lambda c: {"b": c["b"].mT}, r"b is \[8, 16\] f32; .* needs \[16, 8\]"),
        (lambda c: {"out": c["out"].half()}, r"out is \[6, 8\] f16"),
        (lambda c: {"b": c["b"].contiguous()}, "layout has it column-major"),
        (lambda c: {"out": c["out"][:1].expand(6, 8)}, "no expanded or reversed view"),
        (lambda c: {"bias": torch.zeros(16)[::2]}, "bias has the strides .* must be contiguous"),
        (lambda c: {"bias": None}, "takes a, b, bias, out; this call has a, b, out"),
        (lambda c: {"scale_a": c["a"]}, "this call has a, b, bias, scale_a, out"),
        (lambda c: {"a": c["a"].tolist()}, "a is a list; give a PyTorch tensor, or a GPU array"),
        (lambda c: {"a": c["a"].to("meta")}, "a is on meta"),
        (lambda c: {"a": c["a"].to_sparse()}, "a is sparse"),
        (lambda c: {"a": c["a"].as_subclass(type("Packed", (torch.Tensor,), {}))}, "a is a Packed"),
        (lambda c: {"a": c["a"].clone().requires_grad_()}, "a needs a gradient"),
        (lambda c: {"a": Exported(c["a"].clone().requires_grad_())}, "cannot be read through"),
        (lambda c: {"out": c["a"][:, :8]}, "out is a, which the kernel reads"),
        (lambda c: {"out": Exported(c["out"])}, "names no CUDA stream"),
        (lambda c: {"stream": "default"}, "give its handle"),
    ],
)
def test_arrays_that_are_not_the_problems_are_refused(table, change, complaint):
    given, out, _ = plan_call(GEMM, "cpu")
    call = given | {"out": out}
    with pytest.raises(TiletuneError, match=complaint):
        on_cpu(table, GEMM)(**call | change(call))
    assert not launches(table)


def test_the_workspace_is_checked_and_passed_on(table):
    library = table._dispatcher.library
    library.workspace_bytes = lambda plan, arguments: 1024
    plan, (given, out, _) = on_cpu(table, GEMM), plan_call(GEMM, "cpu")
    memory = torch.empty(4096, dtype=torch.uint8)
    memory = memory[-memory.data_ptr() % 256 :]
    for workspace in (None, memory[:1023], memory[16:], memory[::2]):
        with pytest.raises(TiletuneError, match="contiguous array of at least 1,024 bytes"):
            plan(**given, out=out, workspace=workspace)
    plan(**given, out=out, workspace=memory[:1024].view(torch.float32), stream=77)
    assert library.last == (memory.data_ptr(), 77)


def test_host_memory_and_bad_requests_are_refused(table):
    given, out, _ = plan_call(GEMM, "cpu")
    with pytest.raises(TiletuneError, match="a is on cpu, and the plan is for cuda:0"):
        table.prepare(GEMM)(**given | {"a": given["a"].numpy()}, out=out)
    for problem, device, complaint in (
        ((6, 8, 16), 0, "is no Problem"),
        (Problem.grouped([(1, 8, 8)]), 0, "list of sizes"),
        (GEMM, -1, "number of a GPU"),
    ):
        with pytest.raises(TiletuneError, match=complaint):
            table.prepare(problem, device=device)


def test_a_gpu_array_is_exported_to_the_stream_of_the_launch():
    class OnGpu:
        def __init__(self):
            self.__cuda_array_interface__, self.streams = {"stream": 55}, []

        def __dlpack_device__(self):
            return 2, 1

        def __dlpack__(self, *, stream):
            self.streams.append(stream)
            return torch.zeros(2).__dlpack__()

    array = OnGpu()
    assert arrays.describe("a", array, arrays.current_stream(array, 1))[1].device == "cuda:1"
    arrays.describe("a", array, 0)
    assert array.streams == [55, 1]


def test_the_pytorch_methods_refuse_what_is_no_tensor(table):
    x = torch.zeros(4, 4)
    for other in (x.numpy(), Exported(x), [[1.0]], None):
        for method, arguments in (
            (table.linear, (other, x)),
            (table.linear, (x, other)),
            (table.trmm, (x, other)),
            (table.grouped_mm, (other, x, x)),
            (table.scaled_mm, (other, x, None, x)),
            (table.scaled_mm, (x, other, x, x)),
            (table.scaled_grouped_mm, (x, other, x, x, x)),
            (table.moe, (other, x, x, x, x)),
        ):
            with pytest.raises(TiletuneError, match=f"is a {type(other).__name__}; give"):
                method(*arguments)
