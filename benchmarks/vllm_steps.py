"""Steps of vLLM with the plug-in and without: GPU time, logits, coverage, start time and memory.

Each model has four layers at real widths. It is recorded, tuned and served as a user would do it.
This needs an sm90 GPU, vLLM, and `pip install .` in the same environment, for the entry point.
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import torch
from engine_models import MODELS
from vllm_engine import MODES, STEPS, EngineFailed, choose, is_needed, measure
from vllm_models import write_checkpoint

import tiletune
from tiletune.inputs.reading import read_problems

ENGINES_AT_ONCE = 10  # each holds 4 to 9 GiB
OUT = Path("tune-out/vllm").absolute()
# A model, the format of its weights, and the speed-ups sought in decode and in prefill.
CASES = {
    "llama-bf16": ("llama-3-8b", "bf16", 1.04, 1.00),
    "llama-int4": ("llama-3-8b", "int4", 1.08, 1.00),
    "qwen3-bf16": ("qwen3-30b-a3b", "bf16", 1.06, 1.08),
    "qwen3-fp8": ("qwen3-30b-a3b", "fp8", 1.12, 1.08),
}
FP8_SETTINGS = {
    "no DeepGEMM": {"VLLM_USE_DEEP_GEMM": 0},
    "DeepGEMM experts": {"VLLM_USE_DEEP_GEMM": 1, "VLLM_MOE_USE_DEEP_GEMM": 1},
}


@dataclass
class Case:
    """One model in one of vLLM's modes, with what each start of each setting measured."""

    name: str
    mode: str
    runs: dict[str, list[dict]] = field(default_factory=lambda: defaultdict(list))

    @property
    def folder(self) -> Path:
        return OUT / self.name

    @property
    def settings(self) -> dict[str, dict]:
        stock = {"default": {}} | (FP8_SETTINGS if self.name.endswith("fp8") else {})
        return stock | {
            "recording": {"TILETUNE_RECORD": self.folder / "seen"},
            "tiletune": {"TILETUNE_BUNDLE": self.folder / "tuned/bundle"},
        }

    @property
    def stock(self) -> list[str]:
        return [name for name in self.settings if name not in ("recording", "tiletune")]

    def choose(self) -> None:
        for start in ("first", "second"):
            found = choose(self.folder / "model", self.mode, **self.settings["tiletune"])
            print(
                f"{self.name}, {self.mode}: the {start} start took the plug-in "
                f"{found['plugin_s']:.1f} s, of which vLLM took {found['first_calls_s']:.1f} s to "
                f"load kernels that its warm-up needs too"
            )

    def start(self, setting: str) -> None:
        try:
            found = measure(self.folder / "model", self.mode, **self.settings[setting])
        except EngineFailed as failure:
            print(f"{self.name} does not run with {setting!r}:\n{failure}", file=sys.stderr)
        else:
            self.runs[setting].append(found)
            (self.folder / f"{self.mode}.json").write_text(json.dumps(self.runs))


def start_all(starts: Iterable[tuple[Case, str]]) -> None:
    with ThreadPoolExecutor(ENGINES_AT_ONCE) as pool:
        list(pool.map(lambda each: each[0].start(each[1]), starts))


def write_model(name: str) -> None:
    model, weights, *_ = CASES[name]
    if not (OUT / name / "model/reference.pt").exists():
        write_checkpoint(OUT / name / "model", MODELS[model], weights)
        torch.cuda.empty_cache()


def tune_recording(folder: Path, every_size: bool) -> None:
    """The recording also has the sizes of the graphs that no measured step replays."""
    seen = read_problems([folder / "seen"]).problems
    problems = [p for p in seen if every_size or is_needed(p)]
    tiletune.tune(problems, out=folder / "tuned", require_gpu=True)
    tiletune.export_bundle(folder / "tuned")
    print(f"{folder.name}: tuned {len(problems)} of {len(seen)} recorded problems", flush=True)


def main(names: list[str], modes: list[str], rounds: int, every_size: bool) -> None:
    for name in names:
        write_model(name)
    cases = [Case(name, mode) for name in names for mode in modes]
    new = [c for c in cases if c.mode == modes[0] and not (c.folder / "tuned/bundle").exists()]
    start_all((case, "recording") for case in new)
    recorded = [case.name for case in new if case.runs["recording"]]
    for name in recorded:
        tune_recording(OUT / name, every_size)
    for case in cases:
        if case.name in recorded:
            case.choose()
    for _ in range(rounds):
        start_all((case, setting) for case in cases for setting in (*case.stock, "tiletune"))

    for case in cases:
        print(f"\n## {case.name}, {case.mode}, on the {torch.cuda.get_device_name()}\n")
        ours, stock = case.runs["tiletune"], {s: case.runs[s] for s in case.stock if case.runs[s]}
        if not (ours and stock and "bundle takes" in ours[0]["log"]):
            print("An engine or the plug-in did not start; is tiletune installed beside vLLM?")
            continue
        print(*(f"    {line}" for line in re.findall(r"tiletune: .*", ours[0]["log"])), sep="\n")
        report(ours, stock, *CASES[case.name][2:])


def report(ours: list[dict], stock: dict[str, list[dict]], decode: float, prefill: float) -> None:
    print(
        "\n| Step | Fastest stock | us | Ours, us | Speed-up | Sought | In our kernels | Covered |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for step in STEPS:
        times = {name: median(run[step]["gpu_us"] for run in runs) for name, runs in stock.items()}
        best, our_us = min(times, key=times.get), median(run[step]["gpu_us"] for run in ours)
        last = ours[-1][step]
        matrix_us = last["tuned_us"] + last["stock_us"]
        print(
            f"| {step} | {best} | {times[best]:.0f} | {our_us:.0f} | {times[best] / our_us:.3f} "
            f"| {decode if step.startswith('decode') else prefill:.2f} "
            f"| {last['tuned_us'] / matrix_us:.1%} "
            f"| {(last['tuned_us'] + last['beaten_us']) / matrix_us:.1%} |"
        )
    print(
        "\nCovered is the matrix time that runs in our kernels, or was timed no faster in them.\n"
    )
    base = next(iter(stock.values()))
    for key, words, shown in (
        ("logit_error", "Error of the logits against f32", "{:.4f}".format),
        ("memory_bytes", "GPU memory in use", lambda size: f"{size / 2**20:,.0f} MiB"),
    ):
        theirs, mine = (median(run[key] for run in runs) for runs in (base, ours))
        print(f"- {words}: {shown(theirs)} stock, and {shown(mine)} with the plug-in.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="repeatable; default all")
    parser.add_argument("--mode", action="append", choices=MODES, help="default compiled, graphs")
    parser.add_argument("--rounds", type=int, default=3, help="starts of each setting")
    parser.add_argument("--every-size", action="store_true", help="tune all of the recording")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and PyTorch finds none.")
    modes = options.mode or ["compiled", "graphs"]
    main(options.case or list(CASES), modes, options.rounds, options.every_size)
