"""What the plug-in reads from a vLLM worker, and the state of vLLM that it sets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, TypeVar
from unittest.mock import patch

import torch
import vllm
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform
from vllm.utils.torch_utils import current_stream
from vllm.v1.worker import workspace

from tiletune.errors import TiletuneError
from tiletune.integrations.vllm.layers import find_sites
from tiletune.integrations.vllm.layers.packed_layouts import forget_layouts
from tiletune.integrations.vllm.site import Site
from tiletune.integrations.vllm.sizes import standard_sizes
from tiletune.serving.pytorch import eager

T = TypeVar("T")

_GRAPH_FACTOR = "TILETUNE_REDIRECTED_LAYERS"
_WEIGHT_TRANSFERS = ("reload_weights", "save_sharded_state", "save_tensorized_model")


class Engine:
    """One worker, with its model loaded.

    Attributes:
        sizes: The numbers of tokens at which layers are timed and recorded.
        head_sizes: The same for `lm_head`.
        graph_tokens: The size of the largest CUDA graph, or 0.
        cache_folder: Where timings are kept.
    """

    def __init__(self, worker: Any) -> None:
        self._config, self._model = worker.vllm_config, worker.get_model()
        self._worker, self._ranks = worker, get_tp_group()
        self._compile_factors = envs.environment_variables
        self.device: torch.device = worker.device
        self.is_first_rank: bool = self._ranks.rank_in_group == 0
        self.cache_folder = Path(envs.VLLM_CACHE_ROOT, "tiletune")

        scheduler, compilation = self._config.scheduler_config, self._config.compilation_config
        graphs = compilation.cudagraph_capture_sizes or []
        self.graph_tokens: int = max(graphs, default=0)
        self.sizes = standard_sizes(graphs, scheduler.max_num_batched_tokens)
        rows = max([scheduler.max_num_seqs, *graphs])
        self.head_sizes = standard_sizes(graphs, min(rows, scheduler.max_num_batched_tokens))

    @property
    def environment(self) -> str:
        """What the speed of vLLM's kernels depends on, beside the layers."""
        gpu = current_platform.get_device_name(self.device.index or 0)
        settings = envs.compile_factors() | {_GRAPH_FACTOR: None}
        tuned_configs, kernels = envs.VLLM_TUNED_CONFIG_FOLDER, self._config.kernel_config
        versions = vllm.__version__, torch.__version__, torch.version.cuda
        return repr((gpu, versions, sorted(settings.items()), tuned_configs, kernels))

    def require_supported(self) -> None:
        """Refuses the modes in which no layer may be redirected."""
        offload = self._config.offload_config
        modes = {
            "LoRA": self._config.lora_config,
            "batch-invariant mode": envs.VLLM_BATCH_INVARIANT,
            "offloaded weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "devices other than NVIDIA GPUs": (
                self.device.type != eager.KERNEL_DEVICE or torch.version.hip
            ),
        }
        if mode := next((mode for mode, is_on in modes.items() if is_on), None):
            raise TiletuneError(
                f"the plug-in does not support {mode}; unset TILETUNE_BUNDLE and TILETUNE_RECORD "
                f"for this engine"
            )
        with patch.dict(self._compile_factors, {_GRAPH_FACTOR: str}):
            if _GRAPH_FACTOR not in envs.compile_factors():
                raise AttributeError("envs.compile_factors ignores envs.environment_variables")

    def find_sites(self) -> tuple[list[Site], dict[str, str]]:
        """The layers that can be redirected, and the reason for each of the others."""
        with self.step_context():
            return find_sites(self._model, self._config)

    @contextmanager
    def step_context(self) -> Iterator[None]:
        """Lets vLLM's kernels run before the first step.

        They get a workspace that is dropped afterwards. If vLLM's own grew now, its memory would
        be missed when the KV cache is sized.
        """
        current_stream()  # vLLM picks its stream on first use, and must not adopt one of ours
        with (
            patch.object(workspace, "_manager", workspace.WorkspaceManager(self.device)),
            set_current_vllm_config(self._config),
            set_forward_context(None, self._config),
        ):
            yield

    def gather(self, value: T) -> list[T]:
        """The value of each rank of tensor parallelism, which all must call it."""
        values = [value] * self._ranks.world_size
        torch.distributed.all_gather_object(values, value, group=self._ranks.cpu_group)
        return values

    def refuse_weight_transfers(self) -> None:
        """Makes the worker's methods fail that load or save weights in vLLM's layout."""

        def refuse(*arguments: object, **options: object) -> NoReturn:
            raise TiletuneError(
                "tiletune has repacked this engine's 4-bit weights, so vLLM cannot reload or save "
                "them; start it without TILETUNE_BUNDLE"
            )

        for method in _WEIGHT_TRANSFERS:
            setattr(self._worker, method, refuse)

    def before_shutdown(self, callback: Callable[[], None]) -> None:
        """A worker that was forked, or is killed while it frees its memory, runs no `atexit`."""
        shutdown = self._worker.shutdown

        def call_and_shut_down() -> None:
            callback()
            shutdown()

        self._worker.shutdown = call_and_shut_down

    def release_memory(self) -> None:
        """Gives back what timing and reading the weights took, before the KV cache is sized."""
        forget_layouts()
        torch.cuda.empty_cache()

    def separate_compile_cache(self, digest: str) -> None:
        """Keeps graphs apart on the disk unless the same layers are redirected in them."""
        self._compile_factors[_GRAPH_FACTOR] = lambda: digest
        compilation = self._config.compilation_config
        if compilation.cache_dir:  # vLLM uses a folder that the user names without any hash
            compilation.cache_dir = str(Path(compilation.cache_dir, f"tiletune-{digest}"))
