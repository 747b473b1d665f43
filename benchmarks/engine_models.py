"""The models that the engine benchmarks run, their bundles, and timing by PyTorch's own means."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

TOKENS = (1, 16, 128, 1024)
OUT = Path("tune-out/engines")

# Real widths, and a few layers.
_SHARED = {"num_hidden_layers": 4, "num_attention_heads": 32, "head_dim": 128, "dtype": "bfloat16"}
MODELS = {
    "llama-3-8b": {
        **{"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336},
        **{"num_key_value_heads": 8, "vocab_size": 128256, **_SHARED},
    },
    "qwen3-30b-a3b": {
        **{"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768},
        **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
        **{"num_key_value_heads": 4, "vocab_size": 151936, **_SHARED},
    },
}


def tune(*words: object) -> None:
    command = [sys.executable, "-m", "tiletune", *map(str, words)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def model_bundle(name: str) -> Path:
    """Made by the two commands that a user would give, unless it is there already."""
    run = OUT / name
    if not (run / "bundle").exists():
        OUT.mkdir(parents=True, exist_ok=True)
        config = OUT / f"{name}.json"
        config.write_text(json.dumps(MODELS[name]))
        tokens = ",".join(map(str, TOKENS))
        tune("run", "--model", config, "--tokens", tokens, "--out", run, "--require-gpu")
        tune("export", run, "--format", "bundle")
    return run / "bundle"


def capture(work: Callable[[], object]) -> tuple[torch.cuda.CUDAGraph, object]:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    graph.replay()
    return graph, result


def replay_us(graphs: Mapping[str, torch.cuda.CUDAGraph], rounds: int = 21) -> dict[str, float]:
    """Each graph's median time. They take turns, so that all meet the same clocks."""
    spans: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in graphs}
    for _ in range(rounds):
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # the next one is queued while this runs
            start.record()
            graph.replay()
            end.record()
            spans[name].append([start, end])
    torch.cuda.synchronize()
    return {
        name: 1e3 * statistics.median(start.elapsed_time(end) for start, end in taken)
        for name, taken in spans.items()
    }
