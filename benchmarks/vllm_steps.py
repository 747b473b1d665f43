"""Steps of vLLM with the plug-in and without: GPU time, logits, coverage, start time and memory.

Each model has four layers at real widths. It is recorded, tuned and served as a user would do it.
This needs an sm90 GPU, vLLM, and `pip install .` in the same environment, for the entry point.
"""

import argparse
import re
import sys
from pathlib import Path
from statistics import median

import torch
from engine_models import MODELS, tune
from vllm_engine import MODES, STEPS, EngineFailed, measure
from vllm_models import write_checkpoint

OUT = Path("tune-out/vllm").absolute()
# A model, whether it is in block-scaled fp8, and the speed-ups sought in decode and in prefill.
CASES = {
    "llama-bf16": ("llama-3-8b", False, 1.04, 1.00),
    "qwen3-bf16": ("qwen3-30b-a3b", False, 1.06, 1.08),
    "qwen3-fp8": ("qwen3-30b-a3b", True, 1.12, 1.08),
}
FP8_SETTINGS = {
    "no DeepGEMM": {"VLLM_USE_DEEP_GEMM": 0},
    "DeepGEMM experts": {"VLLM_USE_DEEP_GEMM": 1, "VLLM_MOE_USE_DEEP_GEMM": 1},
}


def stock_settings(checkpoint: Path, mode: str, block_fp8: bool) -> dict[str, dict]:
    """Those that run here. Each is started once, which fills vLLM's caches."""
    working = {}
    for name, variables in ({"default": {}} | (FP8_SETTINGS if block_fp8 else {})).items():
        try:
            measure(checkpoint, mode, **variables)
            working[name] = variables
        except EngineFailed as failure:
            print(f"Stock vLLM does not run with the setting {name!r}:\n{failure}", file=sys.stderr)
    return working or sys.exit("No setting of stock vLLM runs here.")


def measure_case(name: str, mode: str, rounds: int) -> None:
    model, block_fp8, *sought = CASES[name]
    checkpoint, seen, tuned = (OUT / name / part for part in ("model", "seen", "tuned"))
    if not (checkpoint / "reference.pt").exists():
        write_checkpoint(checkpoint, MODELS[model], block_fp8)
        torch.cuda.empty_cache()
    settings = stock_settings(checkpoint, mode, block_fp8)
    base = next(iter(settings.values()))
    if not (tuned / "bundle").exists():
        measure(checkpoint, mode, TILETUNE_RECORD=seen, **base)
        tune("run", "--shapes", seen, "--out", tuned, "--require-gpu")
        tune("export", tuned, "--format", "bundle")
    ours = base | {"TILETUNE_BUNDLE": tuned / "bundle"}
    first = measure(checkpoint, mode, **ours)
    print(f"\n## {name}, {mode}, on the {torch.cuda.get_device_name()}\n")
    print(*(f"    {line}" for line in re.findall(r"tiletune: .*", first["log"])), sep="\n")
    if f"{tuned / 'bundle'} takes" not in first["log"]:
        sys.exit("The plug-in did not start; is tiletune installed beside vLLM?")

    contenders = settings | {"tiletune": ours}
    runs = {setting: [] for setting in contenders}
    for _ in range(rounds):  # in turns, so that all meet the same clocks
        for setting, variables in contenders.items():
            runs[setting].append(measure(checkpoint, mode, **variables))
    report(runs.pop("tiletune"), runs, *sought)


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
        ("start_s", "Start with warm caches", "{:.1f} s".format),
        ("memory_bytes", "GPU memory in use", lambda size: f"{size / 2**20:,.0f} MiB"),
    ):
        theirs, mine = (median(run[key] for run in runs) for runs in (base, ours))
        print(f"- {words}: {shown(theirs)} stock, and {shown(mine)} with the plug-in.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="repeatable; default all")
    parser.add_argument("--mode", action="append", choices=MODES, help="default compiled, graphs")
    parser.add_argument("--rounds", type=int, default=3, help="starts of each setting")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and PyTorch finds none.")
    for case in options.case or CASES:
        for mode in options.mode or ("compiled", "graphs"):
            measure_case(case, mode, options.rounds)
