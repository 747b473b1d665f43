"""Starts vLLM on a checkpoint of `vllm_models`, in a process of its own, and measures it.

Several engines may start side by side. Each then measures while all the others wait.
"""

import fcntl
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import pynvml
import torch
from torch.autograd import DeviceType
from vllm_start import timed_start

from tiletune.integrations.vllm import hook
from tiletune.runner.device import find_device
from tiletune.runner.process.gpu_lock import gpu_lock

BATCHES = (1, 16, 128)
PREFILL_TOKENS = 4096
STEPS = (*(f"decode {batch}" for batch in BATCHES), f"prefill {PREFILL_TOKENS}")
MODES = {
    "compiled": {},
    "graphs": {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}},
    "eager": {"enforce_eager": True},
}
_CONTEXT_TOKENS, _PROFILED_STEPS = 32, 20
_LOCK = Path(tempfile.gettempdir(), "tiletune-vllm-benchmark.lock")
_STOCK_PRODUCTS = re.compile(
    r"gemm|gemv|nvjet|splitk|scaled_mm|fused_moe_kernel|marlin|machete", re.I
)
_ATTENTION = re.compile(r"flash|attn|attention", re.I)  # their names mention CUTLASS's GEMM types
_VARIABLES = {
    # Without these, vLLM opens a socket to learn the machine's address.
    **{"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"},
    **{"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
    **{"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"},
    **{"TILETUNE_BUNDLE": "", "TILETUNE_RECORD": "", "OMP_NUM_THREADS": "2"},
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # the kernels that the steps need are compiled as they run
}


class EngineFailed(Exception):
    """Its message is the end of the engine's log."""


def is_needed(problem) -> bool:
    """Whether a step has its size. A 4-bit layer is taken at all sizes or none, and needs more."""
    between = (64, 256, 1024) if problem.weight_format else ()
    return problem.m in (*BATCHES, PREFILL_TOKENS, *between)


def measure(checkpoint: Path, mode: str, **variables: object) -> dict:
    """Returns what `_measure_here` does, and the `log`. `variables` go into the environment."""
    return _in_child("measure", checkpoint, mode, variables)


def choose(checkpoint: Path, mode: str, **variables: object) -> dict:
    """Starts an engine only until the plug-in has chosen, and returns what `timed_start` does.

    It fills the plug-in's cache of timings, which engines that start side by side would disturb.
    """
    return _in_child("choose", checkpoint, mode, variables)


def _in_child(job: str, checkpoint: Path, mode: str, variables: dict) -> dict:
    environment = os.environ | _VARIABLES | {name: str(value) for name, value in variables.items()}
    with tempfile.NamedTemporaryFile("r") as result:
        done = subprocess.run(
            [sys.executable, __file__, job, checkpoint, mode, result.name],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if not (found := result.read()):
            raise EngineFailed(done.stdout[-4000:])
    return json.loads(found) | {"log": done.stdout}


def _start(checkpoint: Path, mode: str):
    from vllm import LLM

    return LLM(
        str(checkpoint),
        skip_tokenizer_init=True,
        max_model_len=PREFILL_TOKENS + 64,
        max_num_batched_tokens=PREFILL_TOKENS,
        max_num_seqs=max(BATCHES),
        kv_cache_memory_bytes=1 << 30,
        gpu_memory_utilization=0.1,  # only what must be free at the start
        enable_prefix_caching=False,
        async_scheduling=False,
        **MODES[mode],
    )


def _choose_here(checkpoint: Path, mode: str, result: Path) -> None:
    def start_and_exit(*arguments) -> None:
        with gpu_lock(find_device()):
            result.write_text(json.dumps(timed_start(*arguments)))
        os._exit(0)

    hook._start = start_and_exit
    _start(checkpoint, mode)


def _measure_here(checkpoint: Path, mode: str, lock: TextIO) -> dict:
    fcntl.flock(lock, fcntl.LOCK_SH)
    started = time.monotonic()
    llm = _start(checkpoint, mode)
    found = {"start_s": time.monotonic() - started, "logit_error": _logit_error(llm, checkpoint)}
    (routers,) = llm.collective_rpc(lambda worker: getattr(worker, "tiletune_routers", []))
    _profile(lambda: None)  # the first profile is slow to start
    fcntl.flock(lock, fcntl.LOCK_EX)
    shapes = [*((batch, batch) for batch in BATCHES), (PREFILL_TOKENS, 1)]
    with gpu_lock(find_device()):  # tuning runs wait too
        for step, (tokens, sequences) in zip(STEPS, shapes, strict=True):
            kernels = _decode(llm, tokens) if tokens == sequences else _prefill(llm)
            found[step] = {"gpu_us": kernels.total(), "kernels": dict(kernels.most_common())}
            if bundle := os.environ["TILETUNE_BUNDLE"]:
                found[step] |= _matrix_time(kernels, Path(bundle), routers, tokens, sequences)
    torch.cuda.empty_cache()
    return found | {"memory_bytes": _memory_in_use()}


def _memory_in_use() -> int:
    """This process's bytes on the GPU, those of its context and its kernels included."""
    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
    return sum(each.usedGpuMemory for each in processes if each.pid == os.getpid())


def _sampling(tokens: int):
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


def _logit_error(llm, checkpoint: Path) -> float:
    """The median over the prompts, since rounding sends a few tokens to other experts."""
    reference, rows = torch.load(checkpoint / "reference.pt"), []
    (hook,) = llm.apply_model(
        lambda model: model.logits_processor.register_forward_hook(
            lambda module, inputs, logits: rows.append(logits[0].float().cpu())
        )
    )
    for prompt in reference["prompts"]:
        llm.generate({"prompt_token_ids": prompt}, _sampling(1), use_tqdm=False)
    hook.remove()
    expected = reference["logits"]
    return ((torch.stack(rows) - expected).norm(dim=1) / expected.norm(dim=1)).median().item()


def _prompts(llm, count: int, tokens: int) -> list[dict]:
    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    ids = torch.randint(vocabulary, (count, tokens), generator=torch.Generator().manual_seed(0))
    return [{"prompt_token_ids": row} for row in ids.tolist()]


def _decode(llm, batch: int) -> Counter:
    engine, unprofiled = llm.llm_engine, 5  # the first step is the prefill of the whole batch
    for number, prompt in enumerate(_prompts(llm, batch, _CONTEXT_TOKENS)):
        engine.add_request(f"{batch}-{number}", prompt, _sampling(unprofiled + _PROFILED_STEPS + 1))
    for _ in range(unprofiled):
        engine.step()
    kernels = _profile(engine.step)
    assert engine.get_num_unfinished_requests() == batch
    while engine.has_unfinished_requests():
        engine.step()
    return kernels


def _prefill(llm) -> Counter:
    prompt = _prompts(llm, 1, PREFILL_TOKENS)

    def step():
        llm.generate(prompt, _sampling(1), use_tqdm=False)

    step()
    return _profile(step)


def _profile(step) -> Counter:
    """Each kernel's microseconds in one step. Time in which two overlap counts for the first."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_PROFILED_STEPS):
            step()
        torch.cuda.synchronize()
    kernels, busy_until = Counter(), 0.0
    on_gpu = (each for each in profile.events() if each.device_type == DeviceType.CUDA)
    for event in sorted(on_gpu, key=lambda each: each.time_range.start):
        start, end = max(event.time_range.start, busy_until), event.time_range.end
        kernels[event.name] += max(end - start, 0) / _PROFILED_STEPS
        busy_until = max(busy_until, end)
    return kernels


def _matrix_time(kernels: Counter, bundle: Path, routers: list, tokens: int, rows: int) -> dict:
    """A step's time in our kernels, in other products, and in those of them that beat ours.

    The first two are from the profile. The last is from the timings that made each choice.
    """
    import tiletune

    if not routers:
        return {"tuned_us": 0}
    table = tiletune.load(bundle)
    names = re.findall(r"^kernel (\w+)$", (bundle / "dispatch.txt").read_text(), re.M)
    ours = {kernel for kernel in kernels if kernel.startswith(tuple(names))}
    theirs = {name for name in kernels.keys() - ours if _STOCK_PRODUCTS.search(name)}
    stock_us = sum(kernels[name] for name in theirs if not _ATTENTION.search(name))
    beaten_us = 0.0
    for router in routers:
        m = rows if router.sites[0].is_head else tokens
        is_eager = router.sites[0].is_head or tokens == PREFILL_TOKENS
        timing, plan = router.timings.get(m), router.plan(m)
        if timing and not (timing.wins_eagerly if is_eager else timing.wins_in_graph):
            beaten_us += timing.stock_us * len(router.sites)
        elif plan and plan.faster_vendor:
            row = table.lookup(replace(router.problem, m=m))
            beaten_us += row["baseline_us"] * len(router.sites)
    tuned_us = sum(kernels[name] for name in ours)
    return {"tuned_us": tuned_us, "stock_us": stock_us, "beaten_us": min(beaten_us, stock_us)}


if __name__ == "__main__":
    job, checkpoint, mode, result = sys.argv[1:]
    if job == "choose":
        _choose_here(Path(checkpoint), mode, Path(result))
    else:
        with _LOCK.open("w") as lock:
            Path(result).write_text(json.dumps(_measure_here(Path(checkpoint), mode, lock)))
