"""The columns of a list of shapes, and the names that they go by."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.inputs.precision import dtype_name, is_only_a_type, names_a_type
from tiletune.inputs.routines import parse_routine
from tiletune.inputs.source import Source
from tiletune.inputs.values import is_missing, key, label, plain, shown

# If a list has two of a column's names, the earlier one here is the column.
_NAMES = {
    "m": "m size_m gemm_m dim_m m_size tokens num_tokens batch_size",
    "n": "n size_n gemm_n dim_n n_size out_features",
    "k": "k size_k gemm_k dim_k k_size in_features",
    "shape": "shape shapes mnk mxnxk problem_size size",
    "sizes": "sizes problem_sizes",
    "problem": "problem kind operation op routine",
    "name": "name label layer",
    "type": "type",
    "weight": "weight count calls call_count num_calls repeats frequency occurrences",
    "batch": "batch batch_count batches num_batches b",
    "groups": "groups num_groups experts num_experts g e",
    "expert_counts": "expert_counts",
    "dtype": "dtype data_type gemm_dtype in_dtype input_dtype precision dtype_a a_dtype a_type "
    "torch_dtype",
    "dtype_b": "dtype_b b_dtype b_type weight_dtype",
    "output": "dtype_d out_dtype output_dtype dtype_c c_type",
    "accumulator": "dtype_acc acc_dtype",
    "scales": "scales",
    "weight_format": "weight_format",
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
# Only a whole expert layer has these. In any other row they are unknown columns.
_LAYER_KEYS = {"topk": "top_k", "numexpertspertok": "top_k", "activation": "activation"}
_MOST_SHOWN = 8
# Whose element type an unknown column gives, by its heading. The first match counts.
_TYPE_OWNERS = {
    owner: re.compile(pattern)
    for owner, pattern in {
        "": r"scale|bias|index|kv|cache|name|label|kernel|model|note|comment",
        "accumulator": r"acc|comput",
        "output": r"out|result|dst|\b[cdy]\b|^[cd]d?type$|type[cd]$",
        "dtype_b": r"weight|rhs|\b(w|b|wei|wt)\b|^[wb]d?type$|type[wb]$",
        "dtype": r"",
    }.items()
}
# Unknown headings that may stand for a column which would otherwise take its default.
_MAY_MEAN = {
    column: re.compile(pattern)
    for column, pattern in {
        "batch": r"^l$|^n?batch(size|cnt|num|dim)?$|batchcount",
        "groups": r"^(n|num|total|num?local|local|nrouted)(experts|groups)$|^(expert|group)count$",
        "layout": r"layout|^[ab]major$|^major[ab]$|transpos|^[ab]trans$|^(op|t)[ab]$",
        "scales": r"^(scale|scaling|quant|q)(mode|type|kind|granularity)?$|^(weight)?blockshape$",
    }.items()
}
_BLAS = {"transa", "transb"}
_NO_EFFECT = {"0", "1", "false", "no", "rc", "quanttype.no"}

SIZE_COLUMNS = ("m", "n", "k", "shape", "sizes")


def find_columns(headings: Iterable[str]) -> dict[str, int]:
    """The position of each column that is there."""
    keys = [key(heading) for heading in headings]
    positions = {name: at for at, name in reversed(list(enumerate(keys)))}
    if "a" in positions:  # then B is the other operand, and no batch
        positions.pop("b", None)
    if any(name.startswith("seq") for name in positions):  # then a batch is not the tokens
        positions.pop("batchsize", None)
    if "atype" in positions and "dtype" in positions:  # then it is `d_type`, the output's
        positions.setdefault("dtyped", positions.pop("dtype"))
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


class Columns:
    """The headings of a table or the keys of an object, which turn its rows into records."""

    def __init__(self, source: Source, headings: Sequence[str]) -> None:
        self.positions, self._headings, self._source = find_columns(headings), headings, source
        keys, known = [key(heading) for heading in headings], set(self.positions.values())
        for at in known:
            if keys.count(keys[at]) > 1:
                raise TiletuneError(f"two columns are named {label(headings[at])}; rename one")
        self._unknown = [at for at in range(len(keys)) if at not in known]
        self._of_layers = {
            at: _LAYER_KEYS[keys[at]] for at in self._unknown if keys[at] in _LAYER_KEYS
        }
        self._used: set[int] = set()
        settled = {*self.positions, *(["layout"] if self.positions.keys() & _BLAS else [])}
        settled |= {"batch"} if any(name.startswith("seq") for name in keys) else set()
        self._doubtful = [
            (at, column)
            for at in self._unknown
            for column, pattern in _MAY_MEAN.items()
            if column not in settled and pattern.search(keys[at])
        ]

    def record(self, cells: Sequence[Any]) -> dict[str, Any]:
        """The cells by column. An element type or a BLAS routine is read under any heading."""
        cells = [*cells, *[""] * (len(self._headings) - len(cells))]
        record = {column: cells[at] for column, at in self.positions.items()}
        if isinstance(word := record.pop("type", None), str) and not is_missing(word):
            column = "dtype" if names_a_type(word) else "problem"
            if column == "dtype":
                _set_type(record, column, word)
            elif is_missing(record.get(column)) or parse_routine(word):
                record[column] = word
        if plain(record.get("problem")) == "moe":
            record |= {column: cells[at] for at, column in self._of_layers.items()}
            self._used |= self._of_layers.keys() if "top_k" in record else set()
        taken = set()
        for at in self._unknown:
            if not isinstance(cell := cells[at], str) or not cell[:1].isalpha():
                continue
            if is_only_a_type(cell) and (owner := _type_owner(self._headings[at])):
                _set_type(record, owner, cell)
                taken.add(at)
            elif is_missing(record.get("problem")) and parse_routine(cell):
                record["problem"] = cell
                taken.add(at)
        self._used |= taken
        for at, column in self._doubtful:
            harmless = {*_NO_EFFECT, plain(record.get("m")) if column == "batch" else ""}
            if not (at in taken or is_missing(cells[at]) or plain(cells[at]) in harmless):
                raise TiletuneError(
                    f"{label(self._headings[at])} is {shown(cells[at])}, which may give the "
                    f"{column}; write that in a column named {column}, or remove this one"
                )
        return record

    def note_unread(self) -> None:
        """Name the columns from which no row has taken anything."""
        unread = [label(self._headings[at]) for at in self._unknown if at not in self._used]
        if unread := [name for name in unread if name]:
            more = f" and {len(unread) - _MOST_SHOWN} more" if len(unread) > _MOST_SHOWN else ""
            self._source.note(f"columns that are not read: {', '.join(unread[:_MOST_SHOWN])}{more}")


def _type_owner(heading: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", heading[:200]).lower()
    return next(owner for owner, pattern in _TYPE_OWNERS.items() if pattern.search(words))


def _set_type(record: dict[str, Any], column: str, written: str) -> None:
    """Two columns that disagree make a type that no kernel takes, which `--dtype` can replace."""
    if is_missing(record.get(column)):
        record[column] = written
    elif dtype_name(record[column]) != dtype_name(written):
        record[column] = f"{dtype_name(record[column])} or {dtype_name(written)} (columns differ)"
