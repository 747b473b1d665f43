"""Lets vLLM's CUDA wheel build and run its models on a CPU.

Its layers, quantization methods, kernel classes, loader and compiler are the real ones. Only what
ends in GPU code is replaced: attention, the fp8 product, and the body of the Triton experts.
"""

import os

# Without these, vLLM opens a socket to learn the machine's address.
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
os.environ |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}

import torch
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class CpuAsGpu(Platform):
    _enum = PlatformEnum.UNSPECIFIED
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def get_device_name(cls, device_id=0):
        return "a CPU"

    @classmethod
    def get_attn_backend_cls(cls, *arguments, **options):
        return "cpu_kernels.AttentionBackend"

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def supports_fp8(cls):
        return True

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return 0

    @classmethod
    def manual_seed_all(cls, seed):
        torch.manual_seed(seed)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "cpu_engine.Worker"


vllm.platforms.current_platform = CpuAsGpu()
