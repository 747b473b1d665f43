"""The weights of a model that Transformers built, and the part that each of them plays."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tiletune.inputs.entry import Skip
from tiletune.inputs.model.linear import SPLITS, Linear, Split
from tiletune.inputs.model.settings import Settings

_NAMES = {
    "q": "q_proj q query query_proj q_lin Wq project_q",
    "k": "k_proj k key key_proj k_lin Wk project_k",
    "v": "v_proj v value value_proj v_lin Wv project_v",
    "qkv": "qkv_proj query_key_value c_attn Wqkv",
    "o": "o_proj out_proj dense c_proj Wo out_lin attention_out o",
    "q_a": "q_a_proj",
    "q_b": "q_b_proj",
    "kv_a": "kv_a_proj_with_mqa",
    "kv_b": "kv_b_proj",
    "gate": "gate_proj w1 w_0",
    "up": "up_proj gate_up_proj w3 w_1 fc1 c_fc dense_h_to_4h fc_in lin1 Wi input_linear layer_1",
    "down": "down_proj w2 fc2 c_proj dense_4h_to_h fc_out lin2 Wo output_linear w_out layer_2",
}
_ROLES = {role: set(names.split()) for role, names in _NAMES.items()}
_FEED_FORWARD = ("gate", "up", "down")
# Wrappers and BERT's nesting, rewritten so that the weights of a block are siblings.
_REWRITES = (
    (r"(_proj)\.linear$", r"\1"),
    (r"attention\.output\.dense$", "attention.self.o_proj"),
    (r"\.intermediate\.dense$", ".up_proj"),
    (r"\.output\.dense$", ".down_proj"),
)
_OTHER_TOWERS = re.compile(
    r"vision|visual|audio|image|video|speech|vq_?model|multi_?modal|talker|token2wav|pooler"
    r"|whisper_encoder|projector"
)
_ROUTER = re.compile(r"\.(?:router|gate|shared_expert_gate)(?:\.|$)")
_NOT_MULTIPLIED = re.compile(r"bias|norm|scale|A_log|\.D$|_emb|static_weight|input\.query$")
_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn")
_MIXER = r"(?:mamba|mixer|linear_attn|conv|self_attn|forget_gate|temporal_block)\."
# How vLLM divides the weights that have none of the usual roles. The first match counts.
_OTHER_SPLITS: tuple[tuple[str, Split], ...] = (
    (r"indexer|compressor|latent_proj|altup|[fg]_a_proj$", "none"),
    (rf"{_MIXER}(?:out_proj|x_proj|linear_out)$|(?:cross|encoder)_attn\.o(?:ut)?_proj$", "k"),
    (rf"{_MIXER}(?:in_proj\w*|(?:dt|gate|q_gate|[abg]|[fg]_b)_proj|output_gate|linear_[xy])$", "n"),
)
_PLANNED: dict[str, Split] = {"colwise": "n", "rowwise": "k"}


def read_weights(model: Any) -> list[Linear | Skip]:
    """Every weight of the language model but its embeddings and routers, and any not understood."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found = [
        each
        for path, module in modules.items()
        if not _OTHER_TOWERS.search(path)
        for each in _own_weights(model, path, module)
    ]
    linears = [each for each in found if isinstance(each, Linear)]
    most_experts = max((linear.experts or 0 for linear in linears), default=0)
    blocks: dict[str, list[Linear]] = defaultdict(list)
    for linear in linears:
        if not (_ROUTER.search(linear.path) and linear.n <= 2 * most_experts):
            blocks[linear.path.rpartition(".")[0]].append(linear)
    placed = (
        linear
        for path, block in blocks.items()
        for linear in _assign_roles(model, modules.get(path), block)
    )
    return [*placed, *dict.fromkeys(each for each in found if isinstance(each, Skip))]


def _own_weights(model: Any, path: str, module: Any) -> Iterator[Linear | Skip]:
    """A module's own matrices, with their roles still open."""
    kinds = {each.__name__ for each in type(module).__mro__}
    if kinds & {"Embedding", "_ConvNd"}:
        return
    for name, parameter in module.named_parameters(recurse=False):
        full, shape = path if name == "weight" else f"{path}.{name}", tuple(parameter.shape)
        for pattern, replacement in _REWRITES:
            full = re.sub(pattern, replacement, full)
        linear = Linear(full, "", 0, 0, "unknown", bias=getattr(module, "bias", None) is not None)
        if name == "weight" and kinds & {"Linear", "Conv1D"} and 0 not in shape:
            batch, transposed = getattr(module, "n_groups", 1), "Conv1D" in kinds
            n, k = shape[::-1] if transposed else shape
            head = model.get_output_embeddings()
            is_head = module is head if head is not None else path.endswith("lm_head")
            role = "lm_head" if is_head else ""
            yield replace(linear, role=role, n=n // batch, k=k, transposed=transposed, batch=batch)
        elif len(shape) < 2 or min(shape[1:]) < 2 or _NOT_MULTIPLIED.search(full):
            continue
        elif len(shape) == 3 and re.search(r"(?:_proj|_proj_weight|_linear)$", full):
            yield _stack(model, module, replace(linear, bias=False), shape)
        elif max(shape[:-1]) > 1 and not _ROUTER.search(full):
            place = re.sub(r"^.*\.\d+\.", "", full)
            yield Skip(place, "it is not known how the model multiplies by this weight")


def _stack(model: Any, module: Any, linear: Linear, shape: tuple[int, ...]) -> Linear | Skip:
    """Routed experts, or else weights that every token goes through."""
    transposed = getattr(module, "is_transposed", None)
    if transposed is None and hasattr(module, "gate_up_proj"):
        transposed = module.gate_up_proj.shape[2] == 2 * module.down_proj.shape[1]
    count, n, k = (shape[0], shape[2], shape[1]) if transposed else shape
    linear = replace(linear, n=n, k=k, transposed=bool(transposed))
    if "Experts" not in type(module).__name__ or "shared" in linear.path:
        return replace(linear, batch=count)
    top_k = Settings(model.config.get_text_config().to_dict()).optional("num_experts_per_tok")
    top_k = top_k or _count(model.modules(), "top_k")
    if not top_k or top_k > count:
        return Skip("the experts", f"num_experts_per_tok must be from 1 to {count}; correct it")
    linear = replace(linear, experts=count, top_k=top_k, bias=getattr(module, "has_bias", False))
    if not linear.path.endswith(".gate_up_proj"):
        return linear
    from tiletune.integrations.transformers.gates import find_activation  # it needs PyTorch

    return replace(linear, activation=find_activation(module, n, "cpu"))


def _count(owners: Any, *names: str) -> int | None:
    """The first of these attributes that one of the owners has as a whole number above 0."""
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _assign_roles(model: Any, owner: Any, block: list[Linear]) -> Iterator[Linear]:
    """A name such as `gate_proj` means what it usually does only among the usual siblings."""
    named = {
        role: linear
        for linear in block
        for role, names in _ROLES.items()
        if linear.path.rpartition(".")[2] in names and not re.search("indexer", linear.path)
    }
    roles: dict[str, str] = {}
    if {"up", "down"} <= named.keys():
        roles = {named[role].path: role for role in _FEED_FORWARD if role in named}
        if "gate" not in named and named["up"].n == 2 * named["down"].k:
            roles[named["up"].path] = "gate_up"
    if named.keys() & {"q", "qkv", "q_a"} or {"k", "v", "o"} <= named.keys():
        roles = {x.path: role for role, x in named.items() if role not in _FEED_FORWARD} | roles
    for linear in block:
        if not (role := linear.role or roles.get(linear.path)):
            yield _other(model, owner, linear)
            continue
        linear = replace(linear, role=role, split=SPLITS[role])
        if role in ("q", "k", "v", "qkv", "q_b"):
            linear = _with_heads(model, owner, linear, named)
        crossing = _CROSS_ATTENTION.search(linear.path)  # its keys come from other tokens than q
        yield replace(linear, role=f"cross_{role}") if crossing else linear


def _with_heads(model: Any, owner: Any, linear: Linear, named: dict[str, Linear]) -> Linear:
    config = model.config.get_text_config()
    heads = _count([owner], "num_heads", "num_attention_heads", "n_head", "n_heads")
    width = _count([owner], "head_dim", "head_size", "attention_head_size")
    if linear.role in ("q", "q_b"):
        return replace(linear, heads=heads or (linear.n // width if width else None))
    queries = named["o"].k if "o" in named else linear.k
    width = width or queries // (heads or getattr(config, "num_attention_heads", 1))
    if linear.role != "qkv":
        return replace(linear, kv_rows=linear.n, kv_heads=named.get("k", linear).n // width or 1)
    kv_rows = max(linear.n - queries, 0)
    kv_heads = kv_rows // (2 * width) or 1
    return replace(linear, heads=queries // width, kv_rows=kv_rows, kv_heads=kv_heads)


def _other(model: Any, owner: Any, linear: Linear) -> Linear:
    """A weight of a state-space layer, of linear attention, of an indexer, and so on."""
    words = [word for word in linear.path.split(".") if not word.isdigit()]
    role = ".".join(word for word in words[-2:] if word not in ("model", "layers"))
    splits = (split for pattern, split in _OTHER_SPLITS if re.search(pattern, linear.path))
    style = (model.tp_plan or {}).get(re.sub(r"\.\d+(?=\.)", ".*", linear.path))
    linear = replace(linear, role=role, split=next(splits, _PLANNED.get(style or "", "unknown")))
    groups, state = _count([owner], "n_groups"), _count([owner], "ssm_state_size")
    if role.endswith(".in_proj") and groups and state:  # Mamba-2's B and C are like KV heads
        return replace(linear, kv_rows=2 * groups * state, kv_heads=groups)
    return linear
