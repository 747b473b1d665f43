"""Runs on made-up times, of shapes that the report must cope with, written straight to tables."""

import random
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

from tiletune import Problem
from tiletune.runner.result import Comparison, Result, Status
from tiletune.space.enumeration import enumerate_space
from tiletune.space.families import FAMILIES
from tiletune.space.target import TARGETS
from tiletune.studies.records import Final, History, KernelRecord, TrialRecord
from tiletune.studies.storage import tables

TARGET = TARGETS["sm90"]
ENVIRONMENT = {"arch": "sm90", "device": "a made-up GPU"}


def made_up_history(
    problem, families=("wgmma",), trials=24, speedup=1.25, fail_every=0, narrowed=None
):
    """Times depend on tile_m, and a little on chance. A `speedup` of None means no baseline."""
    rng = random.Random(str(problem))
    spaces = [enumerate_space(FAMILIES[name], problem, TARGET, narrowed) for name in families]
    history = History(problem, ENVIRONMENT, TARGET.typical.roofline_us(problem))
    for number in range(trials):
        config = rng.choice(spaces[number % len(spaces)].kernels)
        axes = config.values("axis", "launch")
        kernel = KernelRecord(config.family, config.key, axes, config.kernel_name, "0" * 32, 96, 0)
        time_us = (2 + history.roofline_us) * (1.1 + config.tile_m / 256) * rng.uniform(1, 1.03)
        result = Result(Status.OK, samples_us=(time_us,) * 3, error=1e-3)
        if fail_every and number % fail_every == 0:
            result = Result(Status.WRONG_RESULT, f"made to be off by {rng.random():.3f}")
            if number % 2:
                result = Result(Status.COMPILE_FAILED, "made to fail\n  in Gemm<128, 64>")
        history.screened.append(TrialRecord(number, kernel, result))
    for best in history.ranked[:1]:
        comparison = Comparison((best.result,))
        if speedup:
            baseline = Result(Status.OK, samples_us=(best.result.time_us * speedup,))
            comparison = Comparison((best.result,), "madeUpRoutine", baseline)
        history.finals.append(Final(trials, (best.number,), comparison))
    return history


def write_run(folder, *histories):
    folder.mkdir(parents=True, exist_ok=True)
    tables.write_tables(histories, folder)
    return folder


def write_predicted(folder, *problems):
    choices = {problem: made_up_history(problem).winner.kernel for problem in problems}
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "best.predicted.parquet"
    tables.write_table(tables.predicted_table(choices, {"arch": "sm90"}), path)
    return path


def mixed_histories():
    both = ("wgmma", "cutlass2x")
    return [
        made_up_history(Problem.gemm(16, 512, 256, name="up"), both, 40, 2.0, fail_every=5),
        made_up_history(Problem.gemm(4096, 512, 256, name="up"), speedup=0.5),
        made_up_history(Problem.experts(512, 256, 512, 8, dtype="e4m3"), speedup=None),
        made_up_history(Problem.trmm(2048, 2048), ("cutlass2x",), speedup=1.331),
        made_up_history(Problem.grouped([(8, 64, 64), (40, 32, 8)]), ("cutlass2x",), 3, None, 1),
    ]


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.builder.start(tag, dict(attrs))
        if tag == "meta":
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)


def parse_page(path):
    """The page as an HTML parser sees it."""
    parser = _Parser()
    parser.feed(path.read_text("utf-8"))
    return parser.builder.close()


def text_of(element):
    return " ".join(" ".join(element.itertext()).split())
