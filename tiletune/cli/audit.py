"""`tune audit`."""

import json as json_module
import math
import sys
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tiletune.cli import options as o
from tiletune.errors import TiletuneError, require_choice
from tiletune.space.dtypes import DTYPES
from tiletune.space.families import families_for, find_family
from tiletune.space.problem import KINDS

if TYPE_CHECKING:
    from tiletune.audit import Finding

MOST_CASES = 10_000
_COLUMNS = {
    "right": ("ok",),
    "only compiled": ("compiled",),
    "did not compile": ("compile_failed",),
    "did not run": ("launch_failed", "fault", "timeout"),
    "wrong": ("wrong_result", "no_output", "out_of_bounds"),
}


def _filter(metavar: str, default: str) -> Any:
    return typer.Option(metavar=metavar, help=f"Repeatable; default: {default}.")


def _count(what: str) -> Any:
    return typer.Option(metavar="N", min=0, max=MOST_CASES, help=f"{what}, for each family.")


def audit(
    family: Annotated[list[str] | None, _filter("NAME", "all")] = None,
    problem: Annotated[list[str] | None, _filter("KIND", "gemm, grouped, trmm and moe")] = None,
    arch: Annotated[list[str] | None, _filter("NAME", "all that the GPU, if any, runs")] = None,
    dtype: Annotated[list[str] | None, _filter("TYPE", "all")] = None,
    op_class: o.OpClass = None,
    accepted: Annotated[int, _count("Configurations that the rules accept")] = 24,
    rejected: Annotated[int, _count("Near misses that a rule rejects")] = 4,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the sample.")] = 0,
    time: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Wait for no more builds after this.")
    ] = None,
    require_gpu: Annotated[
        bool, typer.Option("--require-gpu", help="Fail without a GPU, and compile nothing.")
    ] = False,
    json: o.Json = False,
) -> None:
    """Hold the rules against the compiler and the GPU, on a sample."""
    from tiletune.audit import audited_targets, try_cases
    from tiletune.audit.sampling import Sampler, Scope
    from tiletune.runner.machine import find_machine

    for key, values, allowed in (("problem", problem, KINDS), ("dtype", dtype, DTYPES)):
        for value in values or ():
            require_choice(key, value, allowed)
    if time is not None and not 0 < time < math.inf:
        raise TiletuneError(f"--time is {time:g}; it must be above 0 seconds")
    narrowed = o.narrowed_axes(op_class)
    named, fitting = (
        list(map(find_family, dict.fromkeys(family or ()))),
        families_for(narrowed, None),
    )
    families = [each for each in named or map(find_family, fitting) if each.name in fitting]
    machine = find_machine(require_gpu=require_gpu)
    targets = audited_targets(machine, arch or ())
    scope = Scope(problem or KINDS, dtype or list(DTYPES), targets, narrowed, machine.target)
    cases = [
        case for each in families for case in Sampler(each, scope, seed).sample(accepted, rejected)
    ]
    if not cases:
        raise TiletuneError(
            "there is nothing to audit; ask for more than 0 configurations, or leave out a filter "
            "(`tune space` shows which rule empties a space)"
        )
    where = f"runs them on {machine.device.name}" if machine.device else "runs none"
    if machine.absence:
        _note(f"No usable GPU: {machine.absence}. Kernels are only compiled.")
    _note(f"The audit builds {len(cases):,} configurations from seed {seed}, and {where}.")

    findings = []
    for finding in try_cases(cases, machine, time):
        findings.append(finding)
        if json:
            print(json_module.dumps(_as_row(finding)), flush=True)
        elif finding.agrees is False:
            print(_as_text(finding), flush=True)
        if len(findings) % 50 == 0:
            _note(f"{len(findings):,} of {len(cases):,} done.")
    if not findings:
        raise TiletuneError(f"nothing was built in {time:g} s; give a longer --time")
    if not json:
        _print_counts(findings)
    _note(_conclusion(findings, len(cases)))
    raise typer.Exit(int(any(finding.agrees is False for finding in findings)))


def _note(text: str) -> None:
    print(text, file=sys.stderr)


def _as_row(finding: "Finding") -> dict[str, object]:
    case = finding.case
    return {
        **case.problem.to_row(),
        "arch": case.target.arch,
        "built_for": f"sm{finding.built_for}",
        "family": case.config.family,
        "config": case.config.key,
        "changed": case.changed,
        "legal": case.reason is None,
        "rule": case.reason and case.reason.rule,
        "status": finding.outcome,
        "message": finding.result and finding.result.message,
        "agrees": finding.agrees,
    }


def _as_text(finding: "Finding") -> str:
    case = finding.case
    assert finding.result is not None
    verdict = f"accepted, but {finding.outcome}: {finding.result.message}"
    if case.reason:
        verdict = f"rejected, but right: {case.reason.rule}: {case.reason.message}"
    return (
        f"{verdict}\n  {case.problem}\n  tune check '{case.config.key}' arch={case.target.arch}\n"
    )


def _print_counts(findings: Sequence["Finding"]) -> None:
    from tiletune.cli.printing import print_grid

    outcomes: dict[tuple[str, str], Counter[str]] = {}
    for finding in findings:
        key = finding.case.config.family, "reject" if finding.case.reason else "accept"
        outcomes.setdefault(key, Counter())[finding.outcome] += 1
    rows = (
        [*key, str(seen.total()), *(str(sum(seen[s] for s in each)) for each in _COLUMNS.values())]
        for key, seen in sorted(outcomes.items())
    )
    print_grid(["family", "the rules", ">tried", *(f">{name}" for name in _COLUMNS)], rows)


def _conclusion(findings: Sequence["Finding"], planned: int) -> str:
    counts = Counter(finding.agrees for finding in findings)
    parts = [f"The rules disagree on {counts[False]:,} of {len(findings):,} configurations."]
    if counts[None]:
        parts.append(f"{counts[None]:,} were only compiled, which says nothing of their results.")
    if left := planned - len(findings):
        parts.append(f"The time ran out before {left:,} more.")
    return " ".join(parts)
