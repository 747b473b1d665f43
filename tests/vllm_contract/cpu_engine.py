"""Starts real vLLM workers on tiny models, each in a process of its own, and runs a few steps."""

import cpu_platform  # noqa: F401

# isort: split
import json
import logging
import multiprocessing
import traceback
import zlib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp

import cpu_kernels
import numpy as np
import pytest
import torch
from cpu_plugin import FASTER, SLOWER, use_cpu_bundle
from vllm import EngineArgs, ModelRegistry, distributed
from vllm.compilation.counter import compilation_counter
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.v1.worker import workspace
from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

from tiletune import Problem
from tiletune.formats.recording import find_recordings
from tiletune.integrations.vllm import startup

VOCABULARY = 320
STEPS = (64, 1, 3, 16, 40)  # the largest first, as in vLLM's profiling run
LLAMA = {
    **{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"},
    **{"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "head_dim": 64},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": VOCABULARY},
    **{"max_position_embeddings": 64, "tie_word_embeddings": False},
}
BIASED = LLAMA | {"attention_bias": True}
TIED = LLAMA | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
TIED |= {"tie_word_embeddings": True, "num_attention_heads": 4, "dtype": "float16"}
MOE = LLAMA | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
MOE |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}

for _model in (GptOssForCausalLM, LlamaForCausalLM, Qwen3ForCausalLM, Qwen3MoeForCausalLM):
    ModelRegistry.register_model(_model.__name__, _model)  # or a subprocess would inspect it


@dataclass
class Setup:
    """One start of an engine.

    Attributes:
        bundle: Names a CPU bundle that has `problems`; a path is a real one.
        slower_from: The m from which a rank times the bundle slower, for each rank.
        prepare: Is given a `MonkeyPatch` before vLLM starts.
        load_format: With "safetensors", the weights are those in `model/` under the folder.
    """

    model: dict
    bundle: str | Path | None = None
    problems: list | None = None
    record: Path | None = None
    compiled: bool = False
    graph_folder: str | Path = ""
    slower_from: tuple[int, ...] = (10**9, 10**9)
    options: dict = field(default_factory=dict)
    prepare: object = None
    load_format: str = "dummy"
    moe_backend: str = "triton"


@dataclass
class Outcome:
    """What one rank did. `launched` are the bundle's calls during the steps."""

    logits: list
    launched: list
    timed: list
    log: list[tuple[str, str]]
    graphs_loaded: int
    graphs_compiled: int
    weights_kept: bool
    workspace_bytes: int
    model_bytes: int
    kernels: str

    @property
    def text(self):
        return "\n".join(message for _, message in self.log)


class Worker(WorkerBase):
    """What vLLM's GPU worker does to load a model, without a model runner."""

    def init_device(self):
        self.device, size = torch.device("cpu"), self.parallel_config.tensor_parallel_size
        distributed.init_distributed_environment(
            size, self.rank, self.distributed_init_method, self.rank, "gloo"
        )
        distributed.ensure_model_parallel_initialized(size, 1)
        workspace.init_workspace_manager(self.device)

    def load_model(self):
        with set_current_vllm_config(self.vllm_config):
            self.model = get_model(vllm_config=self.vllm_config)
        is_dummy = self.load_config.load_format == "dummy"
        for name, weight in self.model.named_parameters() if is_dummy else ():
            is_shard = "proj" in name or "experts" in name
            torch.manual_seed(zlib.crc32(name.encode()) + self.rank * is_shard)
            weight.data.copy_(_random_like(name, weight))
        self.loaded = _addresses(self.model)

    def get_model(self):
        return self.model


def _random_like(name, weight):
    if "norm" in name:
        return torch.ones(weight.shape)
    if "scale" in name:
        return (0.5 + torch.rand(weight.shape)) / 32
    is_unit = weight.element_size() == 1 or "embed" in name
    return torch.randn(weight.shape) / (1 if is_unit else 32)


def _addresses(model):
    return {name: (each.data_ptr(), each.stride()) for name, each in model.named_parameters()}


def _bytes_held(model):
    memory = (each.untyped_storage() for each in (*model.parameters(), *model.buffers()))
    return sum({each.data_ptr(): each.nbytes() for each in memory}.values())


def run(folder: Path, setup: Setup) -> list[Outcome]:
    """Starts with the same `folder` share vLLM's caches."""
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model/config.json").write_text(json.dumps(setup.model))
    meeting = f"file://{mkdtemp(dir=folder)}/ranks"
    ranks = setup.options.get("tensor_parallel_size", 1)
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("fork")) as pool:
        started = [pool.submit(_run_rank, folder, setup, rank, meeting) for rank in range(ranks)]
        return [each.result() for each in started]


def recorded(folder: Path) -> list[Problem]:
    rows = (row for file in find_recordings(folder) for row in json.loads(file.read_text()))
    return list(map(Problem.from_row, rows))


def assert_same_logits(found: Outcome, expected: Outcome, typical: float = 0.06):
    """Row by row. Rounding may send a few tokens to another expert, or to another fp8 value."""
    ours, theirs = np.concatenate(found.logits), np.concatenate(expected.logits)
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    assert np.quantile(errors, 0.9) < typical and errors.max() < 0.3, errors


def _run_rank(*arguments):
    try:
        return _serve(*arguments)
    except Exception:  # the compiler's errors cannot be pickled
        raise RuntimeError(traceback.format_exc()) from None


def _serve(folder, setup, rank, meeting):
    patch, log = pytest.MonkeyPatch(), []
    patch.setenv("VLLM_CACHE_ROOT", str(folder / "cache"))
    patch.setenv("TILETUNE_BUNDLE", str(setup.bundle or ""))
    patch.setenv("TILETUNE_RECORD", str(setup.record or ""))
    # Unlike a handler, a filter stays when vLLM configures its logging.
    logging.getLogger("vllm.tiletune").addFilter(
        lambda record: log.append((record.levelname, record.getMessage())) or True
    )

    def timing(problem):
        return FASTER if problem.m < setup.slower_from[rank] else SLOWER

    open_real_bundle = startup.open_bundle
    library = use_cpu_bundle(patch, setup.problems, timing, digest=str(setup.bundle))
    if isinstance(setup.bundle, Path):
        patch.setattr(startup, "open_bundle", open_real_bundle)
    cpu_kernels.install(patch)
    if setup.prepare:
        setup.prepare(patch)

    worker = _start_worker(folder, setup, rank, meeting)
    held = workspace.current_workspace_manager()._current_workspaces
    workspace_bytes = sum(each.numel() for each in held if each is not None)
    library.launched.clear()
    logits = [step(worker, tokens) for tokens in STEPS]
    worker.shutdown()
    return Outcome(
        *(logits, library.launched, library.timed, log),
        compilation_counter.num_aot_artifacts_loaded,
        compilation_counter.num_aot_compiles,
        weights_kept=worker.loaded == _addresses(worker.model),
        workspace_bytes=workspace_bytes,
        model_bytes=_bytes_held(worker.model),
        kernels=" ".join(router.key for router in getattr(worker, "tiletune_routers", ())),
    )


def _start_worker(folder, setup, rank, meeting):
    compilation = {"mode": 3 if setup.compiled else 0, "cudagraph_mode": "NONE"}
    compilation |= {
        "custom_ops": ["none"],
        "compile_sizes": [],
        "cache_dir": str(setup.graph_folder),
    }
    compilation["pass_config"] = {"fuse_norm_quant": False, "fuse_act_quant": False}  # need CUDA
    config = EngineArgs(
        model=str(folder / "model"),
        load_format=setup.load_format,
        skip_tokenizer_init=True,
        max_num_batched_tokens=max(STEPS),
        max_num_seqs=16,
        distributed_executor_backend="mp",
        compilation_config=compilation,
        moe_backend=setup.moe_backend,
        **setup.options,
    ).create_engine_config()
    arguments = {"vllm_config": config, "rank": rank, "local_rank": rank}
    arguments |= {"distributed_init_method": meeting, "shared_worker_lock": multiprocessing.Lock()}
    wrapper = WorkerWrapperBase()
    wrapper.init_worker([arguments])
    wrapper.init_device()
    wrapper.load_model()
    return wrapper.worker


@torch.inference_mode()
def step(worker, tokens):
    """The logits of up to 16 tokens, as an array. Only the first rank is sure to have them."""
    ids = torch.randint(VOCABULARY, (tokens,), generator=torch.Generator().manual_seed(tokens))
    config = worker.vllm_config
    with set_forward_context(None, config, num_tokens=tokens):
        hidden = worker.model(input_ids=ids, positions=torch.arange(tokens))
    logits = worker.model.compute_logits(hidden[-16:])
    return None if logits is None else logits.float().numpy()
