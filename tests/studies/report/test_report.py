import json
import math
import random
import re
import shlex
import shutil
from dataclasses import replace

import matplotlib
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from report_runs import (
    TARGET,
    made_up_history,
    mixed_histories,
    parse_page,
    text_of,
    write_predicted,
    write_run,
)
from synthetic import run_synthetic
from typer.testing import CliRunner

from tiletune import Problem, TiletuneError
from tiletune.cli.report import report
from tiletune.runner.result import Result, Status
from tiletune.space.enumeration import enumerate_space
from tiletune.space.families import FAMILIES
from tiletune.studies.report import write_report
from tiletune.studies.report.curves import progress, trials_to_near_best
from tiletune.studies.report.importance import find_importance
from tiletune.studies.report.reading import read_run
from tiletune.studies.report.roofline import find_roof, intensity
from tiletune.studies.report.series import find_series
from tiletune.studies.storage.store import lock_folder

pytestmark = pytest.mark.slow  # Matplotlib takes about a second for a page

SMALL = Problem.gemm(64, 512, 256)
TIMES = "\N{MULTIPLICATION SIGN}"


def page_of(folder):
    return parse_page(write_report(folder))


def part(page, name):
    return page.find(f".//*[@id='{name}']")


def rows_of(element):
    return [[text_of(cell) for cell in row] for row in element.findall(".//tbody/tr")]


def case_of(folder, history):
    return read_run(write_run(folder, history) / "best.parquet").cases[0]


def rewrite(path, column, value):
    table = pq.read_table(path)
    index = table.column_names.index(column)
    values = pa.array([value] * len(table), table.schema.field(index).type)
    pq.write_table(table.set_column(index, column, values), path)


@pytest.fixture(scope="module")
def mixed_folder(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("mixed"), *mixed_histories())


@pytest.fixture(scope="module")
def mixed(mixed_folder):
    return page_of(mixed_folder)


@pytest.fixture
def folder(tmp_path):
    return write_run(tmp_path / "run", made_up_history(SMALL, trials=4))


def test_the_command_reports_on_a_study_that_is_in_use(tmp_path):
    run_synthetic(tmp_path / "run", [SMALL])
    app = typer.Typer()
    app.command()(report)
    with lock_folder(tmp_path / "run"):
        done = CliRunner().invoke(app, [str(tmp_path / "run")])
    assert done.exit_code == 0
    assert str(tmp_path / "run/report.html") in done.output
    page = parse_page(tmp_path / "run/report.html")
    [best] = pq.read_table(tmp_path / "run/best.parquet").to_pylist()
    [row] = rows_of(part(page, "winners"))
    assert row[2].startswith(f"{best['time_us']:.1f} ")
    assert row[5:] == ["100.0 cublasGemmEx", f"{best['speedup']:.2f}{TIMES}"]
    command = shlex.split(page.find(".//pre[@class='command']").text)
    assert command == ["tune", "emit", best["config"]]
    assert str(tmp_path) not in text_of(page)


def test_the_page_loads_nothing_and_its_links_lead_somewhere(mixed, mixed_folder):
    source = (mixed_folder / "report.html").read_text("utf-8")
    assert not re.search(r"://|<script|<link|<img|@import|url\((?!#)", source)
    ids = [element.get("id") for element in mixed.iter() if element.get("id")]
    assert len(ids) == len(set(ids))
    links = {element.get("href") for element in mixed.iter()} - {None}
    assert links | set(re.findall(r"url\((#\w+)", source)) <= {f"#{name}" for name in ids}


def test_every_problem_has_a_row_and_only_baselines_make_the_mean(mixed):
    verdicts = [row[-1] for row in rows_of(part(mixed, "winners"))]
    assert verdicts == [
        *(f"2.00{TIMES}", f"0.50{TIMES}", "no baseline", f"1.33{TIMES}", "no working kernel")
    ]
    summary = text_of(mixed.find(".//header"))
    assert f"1.10{TIMES} speed-up" in summary
    assert "2 of 3 beat the baseline 2 not compared" in summary
    assert "1 with no working kernel" in summary


def test_charts_have_a_point_for_each_problem_with_the_numbers(mixed):
    speedup, roofline = part(mixed, "winners").iter("svg")
    assert {a.get("href")[-1] for a in speedup.iter("a")} == set("124")
    assert {a.get("href")[-1] for a in roofline.iter("a")} == set("1234")
    assert text_of(speedup.find(".//a")) == f"up: gemm 16x512x256 bf16 rc 2.00{TIMES}"


def test_each_family_of_a_problem_has_its_own_map(mixed, mixed_folder):
    case = read_run(mixed_folder / "best.parquet").cases[0]
    maps = part(mixed, case.anchor).findall(".//table[@class='heat']")
    assert len(maps) == 2
    for heat, trials in zip(maps, case.families.values(), strict=True):
        columns = [cell.text for cell in heat[0]]
        cells = {(r[0].text, n): c.text for r in heat[1:] for n, c in zip(columns, r, strict=True)}
        best = min((trial for trial in trials if trial.time_us), key=lambda trial: trial.time_us)
        row = "exchange, " * best.axes["exchange"] + str(best.axes["tile_m"])
        assert cells[row, str(best.axes["tile_n"])] == f"{100 * case.fastest_us / best.time_us:.0f}"
    assert [cell.text for heat in maps for cell in heat.findall(".//td[@class='won']")] == ["100"]


def test_failures_that_differ_in_numbers_are_one_reason(mixed):
    wrong, refused = rows_of(part(mixed, "failures"))
    assert wrong[:2] == ["6", "2"]
    assert wrong[2].startswith("made to be off by")
    assert refused[:3] == ["5", "2", "made to fail in Gemm<128, 64>"]


def test_a_run_in_which_everything_failed(tmp_path):
    page = page_of(write_run(tmp_path, made_up_history(SMALL, trials=4, fail_every=1)))
    assert rows_of(part(page, "winners"))[0][-1] == "no working kernel"
    assert "wrong_result: 2 trials" in text_of(part(page, "failures"))
    assert page.find(".//svg") is None


def test_one_trial_and_no_baseline(tmp_path):
    page = page_of(write_run(tmp_path, made_up_history(SMALL, trials=1, speedup=None)))
    assert "No problem has a baseline" in text_of(part(page, "winners"))
    assert "speed-up" not in text_of(page.find(".//header"))
    assert "needs 12 timed trials, and has 1" in text_of(page)


@pytest.mark.parametrize("beside_measured", [False, True])
def test_a_predicted_table_shows_no_measurement(tmp_path, beside_measured):
    if beside_measured:
        write_run(tmp_path, made_up_history(SMALL))
    path = write_predicted(tmp_path, SMALL)
    rewrite(path, "time_us", 1234.5)
    body = page_of(path if beside_measured else tmp_path).find("body")
    assert "Nothing here was measured" in text_of(body.find("header"))
    assert not re.search("\N{MICRO SIGN}s|TFLOP|[Ww]inner|[Ss]peed-up|234\\.5", text_of(body))
    assert body.find(".//svg") is None
    assert rows_of(part(body, "rules"))


def test_names_and_messages_stay_text(tmp_path):
    name = "</title></svg><script>x()</script><b title=\"'>&amp; $\\frac{$ \u5c42"
    histories = [made_up_history(Problem.gemm(m, 64, 64, name=name + "\0\u202e")) for m in (8, 64)]
    failure = replace(histories[0].screened[0], number=99, result=Result(Status.FAULT, name))
    histories[0].screened.append(failure)
    page = page_of(write_run(tmp_path / "<script>&", *histories))
    assert page.find(".//script") is None
    assert page.find("head/title").text == "tiletune: <script>&"
    link = part(page, "winners").find(".//tbody//a")
    assert link.text == name + "\N{REPLACEMENT CHARACTER}" * 2
    assert link.get("title").startswith(name)
    assert page.find(".//svg//a/title").text.startswith(name)
    assert part(page, "failures").find(".//pre").text == name


@pytest.mark.parametrize("narrowed", [None, {"stages": (13,)}])
def test_rules_are_counted_in_the_space_that_was_searched(tmp_path, narrowed):
    history = made_up_history(SMALL, ("cutlass2x",), trials=4, narrowed=narrowed)
    rules = part(page_of(write_run(tmp_path, history)), "rules")
    space = enumerate_space(FAMILIES["cutlass2x"], SMALL, TARGET, narrowed)
    assert {row[0]: int(row[1].replace(",", "")) for row in rows_of(rules)} == space.pruning.counts
    assert f"{len(space.kernels):,} of {space.total:,} kernels are legal" in text_of(rules)


def test_a_family_that_is_not_installed_loses_only_its_rules(tmp_path, monkeypatch):
    write_run(tmp_path, made_up_history(SMALL, ("wgmma", "cutlass2x"), trials=40))
    for name in ("mma", "cutlass2x"):  # from the last, so that the order survives the undo
        monkeypatch.delitem(FAMILIES, name)
    page = page_of(tmp_path)
    assert "cutlass2x This tiletune does not have this family" in text_of(part(page, "rules"))
    assert "consumers_share_the_rows" in text_of(part(page, "rules"))
    assert "Tiles of cutlass2x" in text_of(page)


def test_importance_finds_the_axis_that_matters_and_ranks_no_noise(tmp_path):
    trials = case_of(tmp_path, made_up_history(SMALL, trials=60)).trials
    shares = find_importance(trials).shares
    assert shares["tile_m"] > 0.5
    assert sum(shares.values()) == pytest.approx(1)
    assert "raster" not in shares  # it never varied
    rng = random.Random(0)
    assert not find_importance([replace(t, time_us=rng.uniform(9, 11)) for t in trials]).shares


def test_best_so_far_counts_failed_trials(tmp_path):
    case = case_of(tmp_path, made_up_history(SMALL, trials=5))
    times = (None, 20.0, 40.0, 10.1, 10.0)
    trials = tuple(replace(t, time_us=us) for t, us in zip(case.trials, times, strict=True))
    assert progress(replace(case, trials=trials)) == [0, 0.5, 0.5, 10 / 10.1, 1]
    assert trials_to_near_best(replace(case, trials=trials)) == 4


@pytest.mark.parametrize(
    ("ms", "open_ends"),
    [((16,), (False, False)), ((16, 64), (True, False)), ((16, 64, 2048, 8192), (True, True))],
)
def test_a_roof_is_drawn_only_where_the_run_shows_it(ms, open_ends):
    gpu = replace(TARGET.typical, bandwidth_gbs=2000, sms=114)  # not the model that is listed
    problems = [Problem.gemm(m, 4096, 4096) for m in ms]
    limits = {p: p.flops / gpu.roofline_us(p) / 1e6 for p in problems}
    roof = find_roof(limits, "H100 PCIe")
    assert {p: roof.tflops(intensity(p)) for p in problems} == pytest.approx(limits)
    assert (roof.known[0] == 0, roof.known[1] == math.inf) == open_ends


def test_a_listed_gpu_has_its_whole_roof():
    roof = find_roof({SMALL: SMALL.flops / TARGET.typical.roofline_us(SMALL) / 1e6}, "an H100")
    assert roof.known == (0, math.inf)
    assert roof.peak_tflops == pytest.approx(4096 * 132 * 1980 / 1e6)


def test_many_problems_are_folded_and_coloured_by_kind(tmp_path):
    problems = [Problem.gemm(m, 64 * n, 256) for n in range(1, 12) for m in (256, 16)]
    write_run(tmp_path, *(made_up_history(problem, trials=2) for problem in problems))
    series = find_series(read_run(tmp_path / "best.parquet").cases)
    assert [[case.problem.m for case in each.cases] for each in series] == [[16, 256]] * 11
    page = page_of(tmp_path)
    assert text_of(part(page, "winners").find(".//ul")) == "gemm"
    opened = ["open" in each.attrib for each in part(page, "problems").findall("details")]
    assert opened == [True] + [False] * 21


def test_the_same_run_gives_the_same_bytes_whatever_matplotlib_is_set_to(folder):
    first = write_report(folder).read_bytes()
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path", "font.size": 30}):
        assert write_report(folder).read_bytes() == first


def test_a_table_of_winners_is_enough(folder, tmp_path):
    page = page_of(shutil.copy(folder / "best.parquet", tmp_path / "copy.parquet"))
    assert rows_of(part(page, "winners"))[0][-1] == f"1.25{TIMES}"
    assert "no trials beside it" in text_of(page)
    assert part(page, "failures") is None


def test_out_is_a_file_or_a_folder_but_never_a_table(folder, tmp_path):
    assert write_report(folder, tmp_path) == tmp_path / "report.html"
    assert write_report(folder, tmp_path / "new/a.html").is_file()
    with pytest.raises(TiletuneError, match=r"ending in \.html"):
        write_report(folder, folder / "best.parquet")
    with pytest.raises(TiletuneError, match=r"cannot write .* use another --out"):
        write_report(folder, folder / "best.parquet/a.html")


@pytest.mark.parametrize(
    ("column", "value", "complaint"),
    [
        ("time_us", 0.0, "time_us is 0.0"),
        ("time_us", None, "has no time_us"),
        ("baseline_us", math.nan, "baseline_us is nan"),
        ("config", "{", "Expecting"),
        ("dtype", "f4", "unknown dtype"),
    ],
)
def test_a_damaged_table_is_refused_with_the_remedy(folder, column, value, complaint):
    rewrite(folder / "best.parquet", column, value)
    with pytest.raises(TiletuneError, match=f"best.parquet .*{complaint}.*tune replay"):
        write_report(folder)
    assert not (folder / "report.html").exists()


def test_what_is_no_run_is_refused(folder, tmp_path):
    with pytest.raises(TiletuneError, match="does not exist"):
        write_report(tmp_path / "nowhere")
    with pytest.raises(TiletuneError, match="table of trials"):
        write_report(folder / "trials.parquet")
    with pytest.raises(TiletuneError, match="holds no problem"):
        write_report(write_predicted(tmp_path / "empty"))
    trials = pq.read_table(folder / "trials.parquet")
    other = trials.schema.metadata | {b"tiletune.environment": json.dumps({"arch": "sm80"})}
    pq.write_table(trials.replace_schema_metadata(other), folder / "trials.parquet")
    with pytest.raises(TiletuneError, match="different runs"):
        write_report(folder)
