"""Kernels give the same bits beside a contending kernel, and verification catches a race."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import bench_for, open_kernels

import tiletune
from tiletune import Problem
from tiletune.audit import try_cases
from tiletune.audit.sampling import Sampler, Scope
from tiletune.runner.machine import find_machine
from tiletune.space.dtypes import DTYPES
from tiletune.space.families import FAMILIES
from tiletune.space.families.wgmma import Wgmma
from tiletune.space.families.wgmma.config import WgmmaConfig
from tiletune.space.problem import KINDS

pytestmark = pytest.mark.gpu

CONFIGURATIONS = int(os.environ.get("TILETUNE_TEST_CONFIGURATIONS", "60"))
LAUNCHES = 100  # alone, and as many in company


@dataclass(frozen=True, kw_only=True)
class RacyConfig(WgmmaConfig):
    family = "racy"


class Racy(Wgmma):
    config_type = RacyConfig
    template = str(Path(__file__).parents[1] / "support/racy.cu.j2")


@pytest.fixture
def hopper():
    machine = find_machine()
    if machine.device.capability != 90:
        pytest.skip("needs an sm90 GPU")
    return machine


def sampled_cases(family, machine, count, dtypes=DTYPES):
    scope = Scope(KINDS, dtypes, [machine.target], {}, machine.target)
    return Sampler(family, scope, seed=0).sample(count, 0)


@pytest.mark.parametrize(
    ("family", "dtypes"),
    [("wgmma", DTYPES), ("wgmma", ["e4m3"]), ("moe", DTYPES), ("mma", DTYPES)],
    ids=["wgmma", "fp8", "moe", "mma"],
)
def test_sampled_configurations_pass_all_that_a_finalist_must(family, dtypes, hopper):
    cases = sampled_cases(FAMILIES[family], hopper, CONFIGURATIONS, dtypes)
    assert len(cases) == CONFIGURATIONS
    failures = []
    for case, kernel in zip(cases, open_kernels([case.config for case in cases]), strict=True):
        with bench_for(case.problem) as bench:
            (result,) = bench.verify_fully([bench.bind(kernel)], [100.0], LAUNCHES)
        if not result.ok:
            failures.append(f"{case.problem}: {case.config.key}: {result.message}")
    print(Counter((c.problem.kind, c.problem.dtype, c.problem.scales) for c in cases))
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("shape", [(16, 4096, 1024), (256, 1024, 512)], ids=str)
def test_a_run_catches_a_planted_race(shape, hopper, monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES, "racy", Racy())
    problem = Problem.gemm(*shape, dtype="f64")
    trials = tiletune.tune(problem, family="racy", trials=16, out=tmp_path).trials
    caught = trials[trials["message"].str.contains("changes between launches", na=False)]
    print(trials[["kernel", "status", "message"]].to_string())
    assert set(caught["status"]) == {"wrong_result"}


def test_an_audit_catches_a_planted_race(hopper, monkeypatch):
    monkeypatch.setitem(FAMILIES, "racy", Racy())
    findings = list(try_cases(sampled_cases(FAMILIES["racy"], hopper, 16, ["f64"]), hopper))
    messages = [finding.result.message or "" for finding in findings]
    print(*messages, sep="\n")
    assert any("changes between launches" in message for message in messages)
