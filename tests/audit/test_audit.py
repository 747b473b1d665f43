"""`tune audit`: its sample, its verdicts on a family with planted mistakes, and a real run."""

import json

import pytest
import typer
from planted import Planted
from typer.testing import CliRunner

from tiletune import Problem
from tiletune.audit import sampling
from tiletune.audit.sampling import Sampler, Scope
from tiletune.cli.audit import audit
from tiletune.runner.machine import find_machine
from tiletune.space.dtypes import DTYPES
from tiletune.space.families import FAMILIES
from tiletune.space.problem import KINDS
from tiletune.space.rules import broken_rules, rule
from tiletune.space.target import TARGETS

SM90 = TARGETS["sm90"]


def sample(family, accepted, rejected, seed=0, archs=("sm90",), dtypes=("f16", "e4m3", "cf32")):
    scope = Scope(KINDS, dtypes, [TARGETS[arch] for arch in archs], {}, SM90)
    return Sampler(family, scope, seed).sample(accepted, rejected)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.slow
def test_a_sample_is_seeded_and_says_what_the_rules_say(family):
    cases = sample(family, 20, 6)
    assert cases == sample(family, 20, 6) != sample(family, 20, 6, seed=1)
    assert len({case.config.kernel_name for case in cases}) == 26
    for case in cases:
        reasons = broken_rules(family.rules, case.config, case.target, case.problem.row_major)
        assert reasons == ([case.reason] if case.reason else [])
    broken = {case.reason.rule for case in cases if case.reason}
    if family.name == "moe":  # most of its other rules are on the problem or the GPU
        assert broken >= {"up_product_is_legal", "down_product_is_legal", "tiles_hold_whole_blocks"}
    else:
        assert len(broken) >= 4
    assert {case.changed is None for case in cases if not case.reason} == {False, True}


@pytest.mark.slow
def test_a_sample_reaches_every_class_type_and_problem():
    cases = sample(FAMILIES["cutlass2x"], 160, 0, archs=("sm70", "sm90"), dtypes=DTYPES)
    assert {case.config.core for case in cases} == {"simt", "wmma", "volta", "mma"}
    assert {case.problem.dtype for case in cases} == set(DTYPES)
    assert {case.problem.kind for case in cases} == set(FAMILIES["cutlass2x"].kinds)
    assert all(case.problem.n % 32 for case in cases)


@rule
def name_is_short(config, target):
    return "is long" if config.defect in ("writes_past_output", "none_but_slow") else None


class Misjudged(Planted):
    rules = (name_is_short,)

    def axes(self, problem, target):
        wrongly_accepted = ("does_not_compile", "wrong_edge_tile")
        return {"defect": ("none", *wrongly_accepted, "writes_past_output", "none_but_slow")}


@pytest.mark.compiler
def test_each_mistake_of_a_rule_is_listed_if_this_machine_can_show_it(monkeypatch):
    monkeypatch.setitem(FAMILIES, "planted", Misjudged())
    problem = Problem.gemm(200, 136, 264, dtype="f32")  # the planted kernels know no options
    monkeypatch.setattr(sampling, "ragged_problem", lambda kind, dtype, rng: problem)
    app = typer.Typer()
    app.command()(audit)
    words = ["--family=planted", "--problem=gemm", "--dtype=f32", "--arch=sm80"]
    done = CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False)
    assert done.exit_code == 1
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    found = {json.loads(row["config"])["defect"]: (row["legal"], row["agrees"]) for row in rows}
    ran = find_machine().device is not None
    assert found.pop("does_not_compile") == (True, False)
    assert found.pop("none") == (True, True if ran else None)
    assert found.pop("wrong_edge_tile") == (True, False if ran else None)
    assert found.pop("writes_past_output") == (False, True if ran else None)
    assert found == {"none_but_slow": (False, False if ran else None)}

    text = CliRunner().invoke(app, words).stdout
    assert "accepted, but compile_failed" in text
    assert "no_such_function" in text


@pytest.mark.compiler
def test_a_small_audit_finds_no_disagreement(tune):
    words = "--problem=gemm --dtype=f16 --arch=sm90 --accepted=6 --rejected=1"
    done = tune("audit", "--family=cutlass2x", *words.split())
    assert done.returncode == 0, done.stdout
    assert "Kernels are only compiled" in done.stderr
    assert "disagree on 0 of 7" in done.stderr
    assert done.stdout.splitlines()[1].split()[:5] == ["cutlass2x", "accept", "6", "0", "6"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--dtype half", "unknown dtype"),
        ("--time 0", "above 0 seconds"),
        ("--family wgmma --arch sm80", "nothing to audit"),
        ("--require-gpu", "a GPU is required"),
    ],
)
@pytest.mark.slow
def test_bad_options_are_refused(tune, words, complaint):
    done = tune("audit", *words.split())
    assert done.returncode == 2
    assert complaint in done.stderr
