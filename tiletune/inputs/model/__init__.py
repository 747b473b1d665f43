"""A Hugging Face `config.json`: the products of one forward pass, on one GPU."""

from collections import Counter
from collections.abc import Iterator

from tiletune.inputs.entry import Entry, Skip
from tiletune.inputs.model.attention import attention
from tiletune.inputs.model.feed_forward import feed_forward
from tiletune.inputs.model.linear import Linear, Sharding
from tiletune.inputs.model.quantization import Quantization
from tiletune.inputs.model.settings import Settings, find_settings
from tiletune.inputs.model.stack import find_stack
from tiletune.inputs.source import Source
from tiletune.space.problem import Problem

NAME = "a model's configuration"


def recognises(source: Source) -> bool:
    return find_settings(source.json) is not None


def read(source: Source, sharding: Sharding) -> Iterator[Entry | Skip]:
    settings = find_settings(source.json)
    assert settings is not None
    stack, quantization = find_stack(source, settings), Quantization(source, settings)
    if sharding.ep > 1 and not stack.sparse:
        source.note("the model has no experts, so --ep changes nothing")
    for part in (
        *attention(settings, stack, sharding),
        *feed_forward(source, settings, stack, sharding),
        _head(settings, sharding),
    ):
        if isinstance(part, Skip):
            yield part
            continue
        for precision, layers in Counter(quantization.of(part)).items():
            problem = Problem(
                "gemm" if part.experts is None else "grouped",
                part.rows_per_token,
                part.n,
                part.k,
                groups=part.experts,
                bias=part.bias,
                name=part.name,
                weight=layers,
            )
            yield Entry(part.name, problem, precision, per_token=True)


def _head(settings: Settings, sharding: Sharding) -> Linear | Skip:
    """Engines pad the vocabulary, so it need not divide evenly."""
    if (vocabulary := settings.optional("vocab_size")) is None:
        return Skip("lm_head", "the configuration has no vocab_size")
    n = -(-vocabulary // sharding.tp)
    return Linear("lm_head", n, settings.size("hidden_size"), layers=(), modules=())
