"""From a model's weights to the products that an engine runs: divided, joined and counted."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tiletune.inputs.entry import Entry, Skip
from tiletune.inputs.model.linear import Linear, Sharding
from tiletune.inputs.precision import Precision
from tiletune.space.problem import MOST_TOP_K, Problem

# Projections of one input that engines run as one product, with their rows in this order.
_JOINS = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up"), "qkv_a": ("q_a", "kv_a")}
_JOINED_INTO = {part: whole for whole, parts in _JOINS.items() for part in parts}


def list_products(
    linears: Sequence[Linear], precision_of: Callable[[Linear], Precision], sharding: Sharding
) -> Iterator[Entry | Skip]:
    """An entry for each distinct product, for one token, weighted by the layers that have it."""
    has_experts = any(linear.experts for linear in linears)
    found: dict[tuple[str, Linear, Precision], list[int]] = defaultdict(list)
    for role, parts, precision in _join(linears, precision_of):
        name = _name(role, parts[0], has_experts)
        if not (shards := list(filter(None, map(sharding.shard, parts)))):
            yield Skip(name, "it is not known how engines divide it for --tp; list it in a CSV")
            continue
        n, bias = sum(shard.n for shard in shards), any(shard.bias for shard in shards)
        joined = replace(shards[0], path="", n=n, bias=bias)
        found[name, joined, precision].append(sum(part.flops for part in parts))
    total = sum(linear.flops for linear in linears)
    for (name, linear, precision), flops in found.items():
        problem = Problem(
            "grouped" if linear.experts else "gemm",
            linear.top_k,
            linear.n,
            linear.k,
            layout="rr" if linear.transposed else "rc",
            batch=linear.batch,
            groups=linear.experts,
            bias=linear.bias and not linear.experts,
            name=name,
            weight=len(flops),
        )
        yield Entry(name, problem, precision, per_token=True, model_share=sum(flops) / total)
    for (problem, precision), flops in _expert_layers(linears, precision_of, sharding).items():
        problem = replace(problem, name="moe", weight=len(flops))
        yield Entry("moe", problem, precision, per_token=True, model_share=sum(flops) / total)


def _expert_layers(
    linears: Sequence[Linear], precision_of: Callable[[Linear], Precision], sharding: Sharding
) -> dict[tuple[Problem, Precision], list[int]]:
    """Each kind of gated expert layer as one problem, with the operations of each such layer."""
    downs = {x.path.rpartition(".")[0]: x for x in linears if x.experts and x.role == "down"}
    found: dict[tuple[Problem, Precision], list[int]] = defaultdict(list)
    for up in linears:
        down = downs.get(up.path.rpartition(".")[0])
        if not (up.role == "gate_up" and up.activation and down and up.top_k <= MOST_TOP_K):
            continue
        part = sharding.shard(up)
        if part and part.experts and up.k == down.n and precision_of(up) == precision_of(down):
            sizes = 1, part.k, part.n // 2, part.experts, part.top_k
            problem = Problem.moe(*sizes, activation=up.activation, bias=up.bias)
            found[problem, precision_of(up)].append(up.flops + down.flops)
    return found


def _join(
    linears: Sequence[Linear], precision_of: Callable[[Linear], Precision]
) -> Iterator[tuple[str, list[Linear], Precision]]:
    """Weights are joined only if they are in one module, and alike in all but n."""
    siblings: dict[tuple[str, str], list[Linear]] = defaultdict(list)
    for linear in linears:
        whole = _JOINED_INTO.get(linear.role)
        siblings[linear.path.rpartition(".")[0] if whole else linear.path, whole or ""] += [linear]
    for (_, whole), parts in siblings.items():
        precisions = list(map(precision_of, parts))
        alike = len({(part.k, part.transposed, part.experts, part.batch) for part in parts}) == 1
        complete = sorted(part.role for part in parts) == sorted(_JOINS.get(whole, ()))
        if complete and alike and len(set(precisions)) == 1:
            yield whole, parts, precisions[0]
        else:
            for part, precision in zip(parts, precisions, strict=True):
                yield part.role, [part], precision


def _name(role: str, linear: Linear, has_experts: bool) -> str:
    if role not in ("gate", "up", "gate_up", "down") or linear.experts or not has_experts:
        return role
    return f"shared_{role}" if "shared" in linear.path else f"dense_{role}"
