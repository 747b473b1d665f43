"""The projections of a model's feed-forward blocks: dense, routed and shared."""

from collections.abc import Iterator
from dataclasses import replace

from tiletune import limits
from tiletune.errors import TiletuneError
from tiletune.inputs.model import architectures
from tiletune.inputs.model.linear import Linear, Sharding
from tiletune.inputs.model.settings import Settings
from tiletune.inputs.model.stack import Stack
from tiletune.inputs.source import Source
from tiletune.inputs.values import plain

_BLOCKS = ("mlp", "feed_forward", "block_sparse_moe", "mixer")


def feed_forward(
    source: Source, settings: Settings, stack: Stack, sharding: Sharding
) -> Iterator[Linear]:
    kind, hidden = settings.model_type, settings.size("hidden_size")
    gated = kind not in architectures.UNGATED
    if gated and plain(settings.get("hidden_act")) in ("gelu", "gelu_new", "relu", "relu2"):
        source.note("the feed-forward block is taken to have a gate, so gate_up is twice its width")

    def block(
        prefix: str, width: int, layers: tuple[int, ...], owners: tuple[str, ...], outer: int
    ) -> Iterator[Linear]:
        part = sharding.part(width, "columns of a feed-forward block")
        for name, n, k, modules in (
            ("gate_up", 2 * part, outer, ("gate_proj", "gate_up_proj", "w1"))
            if gated
            else ("up", part, outer, ("up_proj",)),
            ("down", outer, part, ("down_proj", "w2")),
        ):
            paths = (f"{b}.{owner}{each}" for b in _BLOCKS for owner in owners for each in modules)
            yield Linear(prefix + name, n, k, layers, tuple(paths))

    if stack.dense:
        bias = settings.flag("mlp_bias", settings.flag("use_bias", kind in architectures.BIASED))
        prefix = "dense_" if stack.sparse else ""
        for linear in block(prefix, _dense_width(settings), stack.dense, ("",), hidden):
            yield replace(linear, bias=bias)
    if not stack.sparse:
        return

    experts, chosen = settings.size("num_experts"), settings.size("num_experts_per_tok")
    limits.require_within(experts, limits.GROUPS, "experts", "correct the file")
    if chosen > experts:
        raise TiletuneError(f"a token goes to {chosen} of {experts} experts; correct one of them")
    width = settings.optional("moe_intermediate_size") or settings.size("intermediate_size")
    latent = settings.optional("moe_latent_size")
    for linear in block("", width, stack.sparse, ("experts.", "experts.0."), latent or hidden):
        yield replace(linear, experts=sharding.experts(experts), rows_per_token=chosen)
    if latent:
        yield Linear("latent_in", latent, hidden, stack.sparse, ("mixer.fc1_latent_proj",))
        yield Linear("latent_out", hidden, latent, stack.sparse, ("mixer.fc2_latent_proj",))
    copies = settings.optional("n_shared_experts") or int(kind in architectures.ALWAYS_SHARED)
    if shared := settings.optional("shared_expert_intermediate_size") or copies * width:
        owners = ("shared_expert.", "shared_experts.")
        yield from block("shared_", shared, stack.sparse, owners, hidden)


def _dense_width(settings: Settings) -> int:
    if width := settings.optional("intermediate_size_mlp"):
        return width
    kind = settings.model_type
    if kind in architectures.FOUR_TIMES_WIDE and not settings.optional("intermediate_size"):
        return (settings.optional("expansion_ratio") or 4) * settings.size("hidden_size")
    return settings.size("intermediate_size") // (2 if kind in architectures.DOUBLED_WIDTH else 1)
