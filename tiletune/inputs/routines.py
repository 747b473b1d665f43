"""The names that BLAS and other libraries give to operations, as lists of shapes use them."""

import re
from functools import lru_cache
from typing import NamedTuple

from tiletune.inputs.values import key

_LETTERS = {"h": "f16", "s": "f32", "d": "f64", "c": "cf32", "z": "cf64"}
_NAME = re.compile(
    r"(?:(?:cu|roc|hip|c)blas|aten|torch|magma|mkl)?(?:(?P<letter>[hsdcz])?(?P<blas>gemm|trmm|trsm|trsv|trmv"
    r"|symm|symv|hemm|hemv|syr2?kx?|her2?kx?|gemmt|geam|getr[fs]|potr[fs]|geqrf|axpy)"
    r"(?:strided)?(?:batched)?(?:ex)?(?:v2)?(?:64)?"
    r"|(?P<other>conv(?:(?:olution|\dd)\w*)?|rank2?k|spmm|spgemm|sparsegemm|sddmm|softmax"
    r"|cholesky|lu|qr|svd|(?:layer|rms)norm|allreduce|allgather|fmha|sdpa|flashatt\w+))"
)


class Routine(NamedTuple):
    """An operation, such as `trsm`, and the element type that its name implies, if any."""

    name: str
    dtype: str | None


@lru_cache(maxsize=1024)
def parse_routine(word: str) -> Routine | None:
    """The routine that a word such as `cublasDtrsm` names, or None if it is only a label."""
    parts = filter(None, map(_NAME.fullmatch, re.findall(r"[a-z0-9]+", word[:200].lower())))
    # `trsm_left` is a trsm, but `qkv_gemm` and `conv_in` are labels.
    telling = (part for part in parts if part["blas"] and part[0] not in ("gemm", "trmm"))
    if not (found := _NAME.fullmatch(key(word)) or next(telling, None)):
        return None
    return Routine(found["blas"] or found["other"], _LETTERS.get(found["letter"]))
