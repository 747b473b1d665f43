"""A step of two Transformers models under CUDA graphs: swapped, against the fastest stock setting.

A step is one token for each of so many sequences, with no cache. The models run in a process that
cannot import the tuner's libraries, and that has neither a compiler nor the build cache.
"""

import copy
import os
import shutil
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

if "--engine" in sys.argv:
    sys.modules.update(dict.fromkeys(("optuna", "jinja2", "pandas")))

import torch
import transformers
from engine_models import MODELS, capture, model_bundle, replay_us

import tiletune

STEP_TOKENS = (1, 16, 128)
BLAS_LIBRARIES = ("cublas", "cublaslt")
EXPERTS = ("grouped_mm", "batched_mm")  # `eager` reads the routing on the host: no graph holds it


def stock_model(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**MODELS[name])
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def logits(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, use_cache=False).logits


def stock_graphs(model: torch.nn.Module, tokens: torch.Tensor) -> dict[str, tuple]:
    graphs = {}
    for experts in EXPERTS if hasattr(model.config, "num_experts") else ("",):
        if experts:
            model.set_experts_implementation(experts)
        for library in reversed(BLAS_LIBRARIES):  # the default is set last
            torch.backends.cuda.preferred_blas_library(library)
            graphs[f"{library} {experts}".strip()] = capture(partial(logits, model, tokens))
    return graphs


def error(result: torch.Tensor, exact: torch.Tensor) -> float:
    """The median token's, since a near tie in a router sends a few tokens to other experts."""
    return ((result.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).median().item()


@torch.inference_mode()
def measure(name: str, bundle: Path) -> None:
    stock = stock_model(name)
    table, swapped, precise = tiletune.load(bundle), copy.deepcopy(stock), copy.deepcopy(stock)
    precise.float().set_experts_implementation("eager")
    print(f"\n{name}: {len(table.swap(swapped))} layers swapped")
    print("tokens  ours us  stock us  speed-up  errors against f32: ours, stock  fastest stock")
    speedups = []
    for count in STEP_TOKENS:
        tokens = torch.randint(stock.config.vocab_size, (count, 1), device="cuda")
        captured = stock_graphs(stock, tokens) | {"ours": capture(partial(logits, swapped, tokens))}
        times = replay_us({setting: graph for setting, (graph, _) in captured.items()})
        ours_us = times.pop("ours")
        fastest = min(times, key=times.get)
        speedups.append(times[fastest] / ours_us)
        exact = logits(precise, tokens)
        ours, theirs = (error(captured[each][1], exact) for each in ("ours", fastest))
        print(
            f"{count:6}  {ours_us:7.1f}  {times[fastest]:8.1f}  {speedups[-1]:8.3f}  "
            f"{ours:24.4f}, {theirs:.4f} {fastest}"
        )
    print(f"mean {statistics.geometric_mean(speedups):.3f}; calls {table.stats()}")


if __name__ == "__main__":
    bundles = {name: model_bundle(name) for name in MODELS}
    if "--engine" in sys.argv:
        assert shutil.which("nvcc") is None
        for model, folder in bundles.items():
            measure(model, folder)
    else:
        hidden = {"PATH": os.devnull, "TILETUNE_NVCC": os.devnull, "TILETUNE_CACHE": os.devnull}
        subprocess.run([sys.executable, __file__, "--engine"], env=os.environ | hidden, check=True)
