"""A small engine for the vLLM plug-in's tests that need no vLLM."""

from contextlib import nullcontext

import torch

from tiletune import Problem
from tiletune.integrations.vllm.dense_site import DenseSite
from tiletune.integrations.vllm.sizes import standard_sizes
from tiletune.serving.pytorch import operators

K = 32


class Layer(torch.nn.Module):
    def __init__(self, n):
        super().__init__()
        self.weight = torch.randn(n, K, dtype=torch.bfloat16)

    def forward(self, x):
        return self.product(x, self.weight)

    def product(self, x, weight):
        return x @ weight.t()


class LayerSite(DenseSite):
    dtype, stock_kernel = torch.bfloat16, "matmul"

    def __init__(self, name, layer):
        super().__init__(name, layer, "product")
        self.weight, self.problem = layer.weight, Problem.gemm(1, len(layer.weight), K)

    def redirected(self, x, weight):
        if self.intercepts(x.shape[0], None):
            return self.compute((x, weight, None, None, None))
        return self.original(x, weight)

    def sample(self, tokens, generator):
        return inputs(tokens), self.weight, None, None, None

    def stock(self, operands):
        return self.original(*operands[:2])

    def tuned(self, dispatcher, operands):
        return operators.call(dispatcher, "linear", (*operands[:2], None))


class Engine:
    """Two equal layers and a wider one, with graphs at 24 tokens and steps of up to 100."""

    device, environment, is_first_rank = torch.device("cpu"), "a CPU", True
    sizes = head_sizes = standard_sizes([24], 100)
    graph_tokens, step_context, shut_down = 24, nullcontext, None

    def __init__(self, folder, other_ranks=()):
        self.cache_folder, self.other_ranks, self.graph_digest = folder / "cache", other_ranks, None
        self.layers = {"blocks.0.up": Layer(16), "blocks.1.up": Layer(16), "wide": Layer(48)}

    def step(self, tokens):
        x = inputs(tokens)
        for layer in self.layers.values():
            torch.testing.assert_close(layer(x), type(layer).product(layer, x, layer.weight))

    def redirected(self):
        return [name for name, layer in self.layers.items() if "product" in vars(layer)]

    def require_supported(self):
        pass

    def find_sites(self):
        return [LayerSite(*each) for each in self.layers.items()], {"odd": "it is odd"}

    def gather(self, findings):
        return [*self.other_ranks, findings]

    def before_shutdown(self, callback):
        self.shut_down = callback

    def release_memory(self):
        self.is_released = True

    def separate_compile_cache(self, digest):
        self.graph_digest = digest


def inputs(tokens):
    return torch.randn(tokens, K, dtype=torch.bfloat16)
