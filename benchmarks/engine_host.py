"""What a bundle costs the host: loading it, and an eager call beside PyTorch's own."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from engine_models import MODELS, model_bundle

import tiletune

CALLS, ROUNDS = 200, 15  # too few calls to fill the driver's queue, so none waits for the GPU


def host_us(*functions: Callable[[], object]) -> list[float]:
    samples: list[list[float]] = [[] for _ in functions]
    for _ in range(ROUNDS):
        for function, taken in zip(functions, samples, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                function()
            taken.append((time.perf_counter() - start) / CALLS * 1e6)
    return [statistics.median(taken) for taken in samples]


def main() -> None:
    normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    for name, config in MODELS.items():
        bundle, hidden = model_bundle(name), config["hidden_size"]
        attention = config["num_attention_heads"] * config["head_dim"]
        weight, x = normal(hidden, attention), normal(2, attention)
        start = time.perf_counter()
        table = tiletune.load(bundle)
        loaded = time.perf_counter()
        table.linear(x, weight)
        print(
            f"{name}: load {loaded - start:.3f} s, and {time.perf_counter() - loaded:.3f} s for "
            f"the first call, which loads every kernel"
        )
        for m in (1, 16, 100, 1000):
            tensors = normal(m, attention), weight
            functions = (table.linear, torch.nn.functional.linear)
            ours, theirs = host_us(*(partial(function, *tensors) for function in functions))
            print(
                f"  m {m:4}: table.linear {ours:.1f} us, torch.nn.functional.linear {theirs:.1f} us"
            )
        print(f"  calls {table.stats()}")


if __name__ == "__main__":
    main()
