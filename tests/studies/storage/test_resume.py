"""The same command in the same folder, after the kernels, the space or the driver changed."""

import json
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import pandas as pd
import pytest
from synthetic import ENVIRONMENT, TARGET, SyntheticEvaluator

import tiletune
from tiletune import Problem, TiletuneError
from tiletune.space.config import axis, given
from tiletune.space.families import FAMILIES, config_from_key, legal_spaces
from tiletune.space.target import TARGETS
from tiletune.studies.replay.rebuild import replay
from tiletune.studies.report import write_report
from tiletune.studies.search.progress import Progress
from tiletune.studies.search.scheduler import run_searches
from tiletune.studies.search.strategy import Strategy
from tiletune.studies.storage.archive import EXAMPLE, load_histories, write_recording
from tiletune.studies.storage.decoding import study_name
from tiletune.studies.storage.resume import open_studies
from tiletune.studies.storage.store import Store, read_histories
from tiletune.studies.tuning.carry_over import RETIMED, carry_over

RELEASED = Path(__file__).parents[2] / "fixtures/format-1"
A, B = Problem.gemm(16, 512, 512, name="a", weight=3), Problem.gemm(32, 256, 512, name="b")
OLD, NEW = ENVIRONMENT | {"driver": "12.8"}, ENVIRONMENT | {"driver": "13.0"}


class Gpu(SyntheticEvaluator):
    """Builds have the hash `build`. Times are `scale` times the usual, and `broken` ones fail."""

    def __init__(self, build="0" * 32, scale=1.0, broken=(), **options):
        super().__init__(**options)
        self.build, self.scale, self.broken = build, scale, broken

    def true_us(self, config):
        return self.scale * (50 + sum(config.key.encode()) % 13)

    def evaluate(self, problem, config, control):
        built, result = super().evaluate(problem, config, control)
        status = "wrong_result" if config.key in self.broken else "ok"
        samples_us = (self.true_us(config),) * 3 * (status == "ok")
        result = replace(result, status=type(result.status)(status), samples_us=samples_us)
        return replace(built, hash=self.build), result


@pytest.fixture(autouse=True)
def small_family(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "mine", None)
    del FAMILIES["mine"]
    (tmp_path / "mine.j2").write_text("a kernel")
    tiletune.add_family("mine", tmp_path / "mine.j2", axes={"tile": range(40)})


def run(folder, problems, gpu=None, environment=OLD, trials=20, narrowed=None, family="mine"):
    """What `tune run` does once it has a machine."""
    gpu, target = gpu or Gpu(), TARGETS[environment["arch"]]
    gpu.said = []
    progress = Progress(note=gpu.said.append)
    spaces = {problem: legal_spaces(problem, target, [family], narrowed) for problem in problems}
    with Store(folder) as store:
        store.require_environment(environment)
        hardware = target.typical
        opened = open_studies(
            store, spaces, environment, hardware, lambda config: gpu.build, progress.note
        )
        searches = Strategy(trials, "random").searches(spaces, hardware, opened.__getitem__)
        carry_over(store, spaces, target, gpu, progress)
        run_searches(searches, [gpu], progress)
    return gpu


def table(folder, name="best"):
    return pd.read_parquet(folder / f"{name}.parquet")


@pytest.mark.parametrize(
    ("environment", "build", "cause"),
    [(NEW, "0" * 32, "driver was 12.8 and is 13.0"), (OLD, "1" * 32, "compiler of mine changed")],
)
def test_the_winners_are_timed_again_and_old_times_stay_apart(tmp_path, environment, build, cause):
    run(tmp_path, [A])
    (before,), journal = read_histories(tmp_path), (tmp_path / "study.journal").read_bytes()
    slower = run(tmp_path, [A], Gpu(build, scale=10), environment)
    assert cause in slower.said[0]
    assert slower.evaluated[0][1].key == before.winner.kernel.config
    assert len(slower.evaluated) == RETIMED, "the old trials count against the budget"
    assert table(tmp_path, "trials")["time_us"].min() >= 500
    (best,) = table(tmp_path).to_dict("records")
    assert (best["time_us"], best["kernel_hash"]) == (10 * before.winner.result.time_us, build)
    assert (best["name"], best["weight"], best["outdated"]) == ("a", 3, False)

    assert read_histories(tmp_path)[0].earlier == [before]
    assert len(table(tmp_path, "trials.earlier")) == 20
    assert (tmp_path / "study.journal").read_bytes().startswith(journal)
    again = run(tmp_path, [A], Gpu(build), environment)
    assert again.evaluated == again.compared == []
    run(tmp_path, [A], Gpu(build), environment, trials=25)
    assert (
        len({*table(tmp_path, "trials")["tile"], *table(tmp_path, "trials.earlier")["tile"]}) >= 25
    )


def test_neither_other_templates_nor_measured_rates_outdate_a_study(tmp_path):
    run(tmp_path, [A], environment=OLD | {"templates": "1"})
    rates = json.dumps(asdict(TARGET.typical) | {"bandwidth_gbs": 2001.5, "a later rate": 7})
    assert not run(tmp_path, [A], environment=OLD | {"templates": "2", "hardware": rates}).evaluated


def test_problems_that_were_not_asked_for_get_new_winners_too(tmp_path):
    run(tmp_path, [A, B])
    run(tmp_path, [A], Gpu("1" * 32))
    assert table(tmp_path)[["name", "kernel_hash"]].values.tolist() == [
        ["a", "1" * 32],
        ["b", "1" * 32],
    ]


@pytest.mark.slow
def test_a_stop_on_the_way_keeps_every_row_and_marks_the_old_ones(tmp_path):
    run(folder := tmp_path / "run", [A, B])
    with pytest.raises(KeyboardInterrupt):
        run(folder, [A], Gpu(scale=10, stop_after=3), NEW)
    rows = table(folder)
    assert list(zip(rows["outdated"], rows["time_us"] > 500 - 1, strict=True)) == [
        (False, True),
        (True, False),
    ]
    assert tiletune.load(folder).lookup(B)["name"] == "b"
    assert "1 problem not timed since an upgrade" in write_report(folder).read_text()

    write_recording(read_histories(folder), recording := tmp_path / "run.json.xz")
    for _ in range(2):
        replay(recording, tmp_path / "copy")
        assert read_histories(tmp_path / "copy") == read_histories(folder)

    assert len(run(folder, [A], Gpu(scale=10), NEW).evaluated) == 2 * RETIMED - 3
    assert not table(folder)["outdated"].any()


def test_old_winners_that_are_wrong_now_give_way_to_the_next(tmp_path):
    run(tmp_path, [A])
    fastest = [trial.kernel.config for trial in read_histories(tmp_path)[0].ranked]
    run(tmp_path, [A], Gpu(broken=fastest[:10], fails_finals=1), NEW)
    assert table(tmp_path)["config"][0] in fastest[10:]


def test_another_space_or_gpu_is_the_users_change_and_is_refused(tmp_path):
    run(tmp_path, [A], trials=2)
    journal = (tmp_path / "study.journal").read_bytes()
    with pytest.raises(TiletuneError, match="mine's tile was"):
        run(tmp_path, [A], narrowed={"tile": (1, 2)})
    with pytest.raises(TiletuneError, match="device was"):
        run(tmp_path, [A], environment=NEW | {"device": "another"})
    assert (tmp_path / "study.journal").read_bytes() == journal


def test_a_users_family_that_gains_an_axis_carries_its_winners_over(tmp_path):
    run(tmp_path, [A], trials=5)
    tiles = set(table(tmp_path, "trials")["tile"])
    (tmp_path / "mine.j2").write_text("another kernel")
    tiletune.add_family("mine", tmp_path / "mine.j2", axes={"tile": range(40), "pad": [0, 4]})
    timed = run(tmp_path, [A], trials=5).evaluated
    assert {(config.tile, config.pad) for _, config in timed} == {(tile, 0) for tile in tiles}


@pytest.mark.slow
def test_a_family_gains_an_axis_and_a_released_study_opens_and_resumes(tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    before, wgmma = read_histories(tmp_path), FAMILIES["wgmma"]

    @dataclass(frozen=True, kw_only=True)
    class GrownConfig(wgmma.config_type):
        prefetch: int = axis(absent=0)
        gather: bool = given(absent=False)

    class Grown(type(wgmma)):
        config_type = GrownConfig

        def given(self, problem):
            return super().given(problem) | {"gather": False}

        def axes(self, problem, target):
            return {**super().axes(problem, target), "prefetch": (0, 2)}

    monkeypatch.setitem(FAMILIES, "wgmma", Grown())
    kernel = before[0].winner.kernel
    config = config_from_key(kernel.config)
    assert (config.prefetch, config.key, config.kernel_name) == (0, kernel.config, kernel.kernel)
    assert config.changed({"prefetch": 2}).kernel_name != kernel.kernel
    assert read_histories(tmp_path) == before

    near = {name: (value,) for name, value in kernel.axes.items() if name != "raster"}
    environment, problems = before[0].environment, [before[0].problem]
    gpu = run(tmp_path, problems, Gpu("1" * 32), environment, 12, near, "wgmma")
    assert gpu.evaluated[0][1] == config
    assert {config.prefetch for _, config in gpu.evaluated} == {0, 2}
    assert [history.earlier for history in read_histories(tmp_path)] == [[h] for h in before]
    assert list(table(tmp_path)["kernel_hash"]) == ["1" * 32] * 2


def test_an_axis_at_its_absent_value_outdates_nothing(tmp_path, monkeypatch):
    run(tmp_path, [A], trials=4)
    family = FAMILIES["mine"]

    @dataclass(frozen=True, kw_only=True)
    class GrownConfig(family.config_type):
        pad: int = axis(absent=0)

    monkeypatch.setattr(family, "config_type", GrownConfig)
    monkeypatch.setattr(family, "axes", lambda *_: {"tile": tuple(range(40)), "pad": (0, 4)})
    assert len(run(tmp_path, [A], trials=12).evaluated) == 8
    assert len(table(tmp_path, "trials")) == 12
    assert read_histories(tmp_path)[0].earlier == []


def test_a_released_study_keeps_its_name_whatever_columns_problems_gain(monkeypatch):
    name = json.loads((RELEASED / "study.journal").read_text().partition("\n")[0])["study_name"]
    problem, to_row = read_histories(RELEASED)[0].problem, Problem.to_row
    monkeypatch.setattr(Problem, "to_row", lambda self: to_row(self) | {"later": None})
    assert study_name(problem, 1) == name
    monkeypatch.setattr(Problem, "to_row", lambda self: to_row(self) | {"later": 4})
    assert study_name(problem, 1) != name


@pytest.mark.slow
def test_every_stored_configuration_parses_to_its_stored_name():
    recordings = (Path(__file__).parents[3] / "benchmarks/recordings").glob("*-trmm.json.xz")
    for source in (RELEASED, EXAMPLE, *recordings):
        for history in load_histories(source):
            for trial in history.screened:
                config = config_from_key(trial.kernel.config)
                assert (config.key, config.kernel_name) == (
                    trial.kernel.config,
                    trial.kernel.kernel,
                )
