"""Whole runs for sm80 on a fake GPU: which family a folder's problems are searched in."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from runs import fake_gpus, gpus_here
from typer.testing import CliRunner

from tiletune import TiletuneError
from tiletune.cli import app
from tiletune.codegen.artifact import Artifact, BuildFailure
from tiletune.export.header import cutlass_header
from tiletune.export.winners import read_tuned
from tiletune.runner import backends
from tiletune.studies.storage.store import read_histories

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[2] / "fixtures/format-1-sm80"
DEVICE = "NVIDIA H100 80GB HBM3"
NEWER_DRIVER = 13010  # than the released study's, which is so outdated on every machine
SHAPE = "16x512x256"


class Builder(backends.Builder):
    """Compiles nothing. The kernels of the `failing` families do not build."""

    failing = ()

    def _launcher(self, template):
        return __file__

    def _build(self, family, batch):
        for job in batch:
            name = job.config.kernel_name
            if family.name in self.failing:
                job.future.set_result(BuildFailure(name, job.hash, "made to fail"))
            else:
                job.future.set_result(Artifact(name, job.hash, __file__, 128, 0, 1.0))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`tune run`. It returns what the command said."""
    monkeypatch.setattr(backends, "Builder", Builder)
    monkeypatch.setenv("TILETUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def run(*words, shapes=(SHAPE,), out="out", trials=3, arch="sm80"):
        words += ("--problem", "gemm", "--arch", arch, "--trials", str(trials), "--out", out)
        words += tuple(word for shape in shapes for word in ("--shape", shape))
        with gpus_here(fake_gpus(tmp_path, DEVICE, driver=NEWER_DRIVER)):
            done = CliRunner().invoke(app, ["run", *words], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.output

    return run


@pytest.fixture
def released(tmp_path):
    """The folder that release 0.1.0 left on a fake GPU, after the command that `run` repeats."""
    return shutil.copytree(RELEASED, tmp_path / "out")


def families(folder, table="best"):
    return list(pd.read_parquet(Path(folder, f"{table}.parquet"))["family"])


def test_if_no_mma_kernel_works_cutlass_follows_and_the_run_resumes_there(run, monkeypatch):
    monkeypatch.setattr(Builder, "failing", ("mma",))
    assert "Going on with cutlass2x." in run()
    assert families("out", "trials") == ["mma"] * 3 + ["cutlass2x"] * 3
    assert "ran 0 trials" in run()
    assert families("out") == ["cutlass2x"]


def test_a_released_study_goes_on_in_its_family_and_loses_nothing(run, released):
    (before,), journal = read_histories(released), (released / "study.journal").read_bytes()
    assert "Going on with cutlass2x for 1 of the 1 problems" in run()
    assert (released / "study.journal").read_bytes().startswith(journal)
    (after,) = read_histories(released)
    assert after.earlier == [before]
    assert {t.kernel.config for t in after.screened} == {t.kernel.config for t in before.screened}

    assert "ran 0 trials" in run()
    assert "ran 2 trials" in run(trials=5)
    assert families(released, "trials") == ["cutlass2x"] * 5
    header, left_out = cutlass_header(read_tuned(released / "best.parquet"))
    assert (b"gemm_bf16_rc" in header, left_out) == (True, [])


def test_a_study_that_is_up_to_date_goes_on_in_its_family_too(run):
    run("--family", "cutlass2x")
    assert "ran 1 trials" in run(trials=4)
    assert families("out", "trials") == ["cutlass2x"] * 4
    with pytest.raises(TiletuneError, match="the family was cutlass2x and is mma"):
        run("--family", "mma")


def test_a_released_study_for_sm90_is_not_affected(run, tmp_path):
    folder = shutil.copytree(RELEASED.with_name("format-1"), tmp_path / "out")
    assert "Going on with" not in run(shapes=["16x6144x4096"], arch="sm90")
    assert set(families(folder)) == {"wgmma"}


def test_a_study_that_describes_no_space_is_known_by_its_trials(run, released):
    journal = released / "study.journal"
    lines = [json.loads(line) for line in journal.read_text().splitlines()]
    for line in lines:
        line.get("user_attr", {}).get("tiletune", {})["space"] = None
    journal.write_text("".join(json.dumps(line) + "\n" for line in lines))
    run()
    assert families(released) == ["cutlass2x"]


def test_further_sizes_follow_their_product_and_other_products_get_the_default(run, released):
    shapes = ("64x512x256", "64x1024x256")
    assert "for 1 of the 2 problems" in run(shapes=shapes)
    assert families(released) == ["cutlass2x", "cutlass2x", "mma"]
    assert "ran 0 trials" in run(shapes=(SHAPE, *shapes))


def test_if_the_kept_family_fails_the_default_follows(run, released, monkeypatch):
    monkeypatch.setattr(Builder, "failing", ("cutlass2x",))
    assert "Going on with mma." in run(shapes=["64x512x256"])
    assert "ran 0 trials" in run(shapes=["64x512x256"])


def test_a_warm_start_does_not_choose_the_family_and_says_when_it_is_of_no_use(run, released):
    assert "add --family cutlass2x" in run("--warm-start", "out", out="new")
    assert families("new") == ["mma"]
    said = run("--warm-start", "out", "--family", "cutlass2x", out="same", trials=1)
    assert "add --family" not in said
    won = [read_histories(Path(folder))[0].winner.kernel.config for folder in ("out", "same")]
    assert won[0] == won[1]


def test_a_released_study_is_replayed_in_its_family_and_the_copy_resumes(run, released, tune):
    assert tune("replay", "out", "--sampler", "tpe", "--out", "searched").returncode == 0
    assert tune("replay", "out", "--out", "copy").returncode == 0
    run(out="copy")
    assert families("searched") == families("copy") == ["cutlass2x"]
