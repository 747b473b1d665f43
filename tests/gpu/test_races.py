"""Kernels give the same bits beside a contending kernel, and verification catches a race."""

import os
import random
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
from tiletune.space.enumeration import enumerate_space
from tiletune.space.families import FAMILIES
from tiletune.space.families.wgmma import Wgmma
from tiletune.space.families.wgmma.config import WgmmaConfig
from tiletune.space.problem import KINDS

pytestmark = pytest.mark.gpu

CONFIGURATIONS = int(os.environ.get("TILETUNE_TEST_CONFIGURATIONS", "60"))
LAUNCHES = 100  # alone, and as many in company
BLOCK = {"dtype": "e4m3", "scales": "block"}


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
    print(Counter((c.problem.kind, c.problem.dtype, c.problem.scales) for c in cases))
    assert_all_pass([(case.problem, case.config) for case in cases])


@pytest.mark.parametrize(
    "problem",
    [
        Problem.gemm(2500, 2920, 400, alpha=-0.5, bias=True, out_dtype="f16", **BLOCK),
        Problem.gemm(77, 400, 1104, beta=1.5, **BLOCK),
        Problem.experts(5000, 1288, 656, 23, **BLOCK),
        Problem.experts(9000, 2568, 112, 70, **BLOCK),  # one step for each tile
    ],
    ids=str,
)
def test_the_block_scaled_loop_runs_ahead_from_tile_to_tile(problem, hopper):
    space, rng = enumerate_space(FAMILIES["wgmma"], problem, hopper.target), random.Random(0)
    configs = []
    for halves in (1, 2):
        kernels = [c for c in space.kernels if c.runs_ahead and c.halves == halves]
        assert kernels
        configs += [
            rng.choice(space.launches(c)) for c in rng.choices(kernels, k=CONFIGURATIONS // 8)
        ]
    assert_all_pass([(problem, config) for config in configs])


def assert_all_pass(cases):
    failures = []
    for (problem, config), kernel in zip(cases, open_kernels([c for _, c in cases]), strict=True):
        with bench_for(problem) as bench:
            (result,) = bench.verify_fully([bench.bind(kernel)], [100.0], LAUNCHES)
        if not result.ok:
            failures.append(f"{problem}: {config.key}: {result.message}")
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
