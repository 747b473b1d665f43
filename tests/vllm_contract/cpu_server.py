"""The `vllm` command on a CPU. The engine runs in a second process, which imports this file too."""

import cpu_engine

# isort: split
import cpu_kernels
import pytest
from cpu_plugin import use_cpu_bundle
from vllm.entrypoints.cli.main import main
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes


class Worker(cpu_engine.Worker):
    """Runs a step of as many tokens as the scheduler asks for. It keeps no KV cache."""

    def init_device(self):
        cpu_kernels.install(patch := pytest.MonkeyPatch())
        use_cpu_bundle(patch)
        super().init_device()

    def get_kv_cache_spec(self):
        return {}

    get_kv_cache_layer_configs = get_kv_cache_spec  # its name in 0.36

    def initialize_from_config(self, config):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_supported_tasks(self):
        return ("generate",)

    def execute_model(self, scheduled):
        ids, tokens = list(scheduled.num_scheduled_tokens), scheduled.total_num_scheduled_tokens
        sampled = [[int(cpu_engine.step(self, tokens)[-1].argmax())] for _ in ids]
        output = {"req_ids": ids, "sampled_token_ids": sampled}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # not in 0.36
            output["req_id_to_index"] = {each: place for place, each in enumerate(ids)}
        return ModelRunnerOutput(**output)


if __name__ == "__main__":
    main()
