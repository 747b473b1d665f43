"""The columns of a list of shapes, and the names that they go by."""

from collections.abc import Iterable

from tiletune.errors import TiletuneError
from tiletune.inputs.source import Source
from tiletune.inputs.values import key, label

# If a list has two of a column's names, the earlier one here is the column.
_NAMES = {
    "m": "m size_m gemm_m dim_m m_size tokens num_tokens batch_size",
    "n": "n size_n gemm_n dim_n n_size out_features",
    "k": "k size_k gemm_k dim_k k_size in_features",
    "shape": "shape shapes mnk mxnxk problem_size size",
    "sizes": "sizes problem_sizes",
    "problem": "problem kind operation op",
    "name": "name label layer",
    "type": "type",
    "weight": "weight count calls call_count num_calls repeats frequency occurrences",
    "batch": "batch batch_count batches b",
    "groups": "groups num_groups experts num_experts g e",
    "expert_counts": "expert_counts",
    "dtype": "dtype data_type gemm_dtype in_dtype input_dtype precision dtype_a a_dtype a_type",
    "dtype_b": "dtype_b b_dtype b_type weight_dtype",
    "output": "dtype_d d_type out_dtype output_dtype dtype_c c_type",
    "accumulator": "dtype_acc acc_dtype",
    "scales": "scales",
    "fast_accum": "fast_accum use_fast_accum use_fast_acc",
    "layout": "layout",
    "transa": "transa",
    "transb": "transb",
    "bias": "bias has_bias use_bias",
    "alpha": "alpha",
    "beta": "beta",
    "side": "side",
    "fill": "fill uplo",
    "diag": "diag",
    "trans": "trans",
    "conj": "conj",
}
_KEYS = {column: [key(name) for name in names.split()] for column, names in _NAMES.items()}
_MOST_SHOWN = 8

SIZE_COLUMNS = ("m", "n", "k", "shape", "sizes")


def find_columns(headings: Iterable[str]) -> dict[str, int]:
    """The position of each column that is there."""
    keys = [key(heading) for heading in headings]
    positions = {name: at for at, name in reversed(list(enumerate(keys)))}
    if "a" in positions:  # then B is the other operand, and no batch
        positions.pop("b", None)
    if any(name.startswith("seq") for name in positions):  # then a batch is not the tokens
        positions.pop("batchsize", None)
    found = {}
    for column, names in _KEYS.items():
        if present := [positions[name] for name in names if name in positions]:
            found[column] = present[0]
    if {"n", "k"} <= found.keys():
        found.pop("shape", None)
    return found


def gives_sizes(columns: Iterable[str]) -> bool:
    present = set(columns)
    return len(present & {"m", "n", "k"}) >= 2 or bool(present & {"shape", "sizes"})


def choose_columns(source: Source, headings: list[str]) -> dict[str, int]:
    """As `find_columns`, but a doubled column is refused, and unknown ones are noted."""
    columns, keys = find_columns(headings), [key(heading) for heading in headings]
    for at in columns.values():
        if keys.count(keys[at]) > 1:
            raise TiletuneError(f"two columns are named {label(headings[at])}; rename one")
    unread = [label(name) for at, name in enumerate(headings) if at not in columns.values()]
    if unread := [name for name in unread if name]:
        more = f" and {len(unread) - _MOST_SHOWN} more" if len(unread) > _MOST_SHOWN else ""
        source.note(f"columns that are not read: {', '.join(unread[:_MOST_SHOWN])}{more}")
    return columns
