"""Timing a bundle's own files, on a fake GPU."""

import json

import pytest
from fleet_runs import SMALL, fleet_run
from made_up_runs import FEW_WGMMA, kept_bundle, made_up_run
from runs import fake_gpus, gpu_log, gpus_here

import tiletune
from tiletune import Problem, TiletuneError
from tiletune.export.bundle import export_bundle
from tiletune.export.remeasure import remeasure_bundle
from tiletune.runner.process.client import Worker
from tiletune.runner.result import Result, Status
from tiletune.serving.library import Library
from tiletune.space.families import config_from_key
from tiletune.studies.replay.remeasure import remeasure_here
from tiletune.studies.storage.merge import merge_runs

pytestmark = pytest.mark.slow


def remeasured(bundle, folder, name, **settings):
    with gpus_here(fake_gpus(folder, name, **settings)):
        return remeasure_bundle(bundle, print)[1]


def test_a_bundle_of_the_first_release_runs_from_its_own_files(tune, tmp_path):
    bundle = kept_bundle(tmp_path)
    (row,) = map(json.loads, tune("show", bundle, "--json").stdout.splitlines())
    done = tune("replay", "bundle", "--remeasure", "--json", **fake_gpus(tmp_path, row["device"]))
    now = json.loads(done.stdout.splitlines()[0])
    assert (now["kernel"], now["recorded_us"]) == (row["kernel"], row["time_us"])
    assert now["change"] == pytest.approx(1 / row["speedup"] - 1)  # a fake baseline is as fast
    assert done.returncode == now["drifted"]
    assert [entry["request"] for entry in gpu_log(tmp_path)[:2]] == ["trial", "compare"]
    assert all(entry["library"].startswith(f"{bundle}/kernels/") for entry in gpu_log(tmp_path))
    assert "add --remeasure" in tune("replay", bundle).stderr
    assert "needs a GPU" in tune("replay", bundle, "--remeasure").stderr


def test_failures_other_gpus_and_damage_are_told(tmp_path, monkeypatch):
    bundle = kept_bundle(tmp_path)
    monkeypatch.setattr(Worker, "trial", lambda *_: Result(Status.WRONG_RESULT, "planted"))
    first = remeasured(bundle, tmp_path, "another model")[0]
    assert (first.drifted, first.result.message, first.recorded_us) == (True, "planted", None)
    with pytest.raises(TiletuneError, match="holds code for sm90, and the A100 is sm80"):
        remeasured(bundle, tmp_path, "A100", capability=80)
    next(bundle.glob("kernels/sm90/*")).write_bytes(b"other")
    with pytest.raises(TiletuneError, match="does not have its checksum"):
        remeasured(bundle, tmp_path, "H100")


@pytest.mark.compiler
def test_each_gpu_times_its_own_part_of_a_fleet(tmp_path):
    runs = [
        fleet_run(tmp_path / model, model, {SMALL: 10 + place}, place=place, hashed=True)
        for place, model in enumerate(("H100", "H200"))
    ]
    merge_runs(runs, tmp_path / "fleet", print)
    row = tiletune.load(runs[1]).lookup(SMALL)
    (found,) = remeasured(export_bundle(tmp_path / "fleet"), tmp_path, "H200")
    assert (found.kernel, found.recorded_us, found.drifted) == (row["kernel"], 11, False)
    options = [*map(int, config_from_key(row["config"]).launch_options), *[0] * 8][:8]
    assert gpu_log(tmp_path)[0]["kernel"] == f"{row['kernel']} {options}"
    with gpus_here(fake_gpus(tmp_path, "H200")):
        assert remeasure_here(tmp_path / "fleet", print)[1][0].recorded_us == 11


@pytest.mark.compiler
def test_every_kernel_that_ships_is_run_on_a_problem_that_the_bundle_serves(tmp_path):
    problems = [SMALL, Problem.experts(64, 512, 256, 8)]
    problems.append(Problem.trmm(256, 128, dtype="bf16", layout="ccc"))
    run = made_up_run(tmp_path / "run", problems, "sm90", FEW_WGMMA, trials=3, hashed=True)
    bundle = export_bundle(run)
    found, library = remeasured(bundle, tmp_path, "a made-up GPU"), Library(bundle)
    shipped = {path.stem for path in bundle.glob("sources/*.cu")} - {"wgmma_launcher"}
    assert {each.kernel for each in found} == shipped
    assert [each.problem for each in found if each.recorded_us] == problems
    assert len(found) > len(problems)
    assert all(library.plan(each.problem) for each in found)
