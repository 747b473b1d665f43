"""PyTorch's TunableOp files, tuned or untuned: an operator and its BLAS arguments on each line."""

import re
from collections.abc import Iterator

from tiletune.errors import TiletuneError
from tiletune.inputs.entry import Entry, Skip, from_blas
from tiletune.inputs.precision import Precision, of_operands, with_other_types
from tiletune.inputs.source import Source, located
from tiletune.inputs.values import label

NAME = "a PyTorch TunableOp file"

_OPERATOR = re.compile(r"""\b([a-z]{1,40})TunableOp_([\w:<>]+)[\s"',;|]*(\w*)""", re.I)
_SIGNATURE = re.compile(r"\b[ntc]{2}_\d+_\d+_\d", re.I)
_ENDS_IN_A_SIZE = re.compile(r"\b[ntc]{2}(?:_\d++){3}(?:_b_\d++)?$", re.I)
_VALIDATOR = re.compile(r"\W*Validator\W+PT_VERSION", re.I)
_ARGUMENTS = re.compile(
    r"(?P<transposes>[ntc]{2})_(?P<m>\d{1,12})_(?P<n>\d{1,12})_(?P<k>\d{1,12})"
    r"(?:_b_(?P<batch>\d{1,12}))?(?:_ld_(?P<ld>\d+_\d+_\d+))?"
    r"(?:_rw_(?P<rowwise>[01]))?(?:_bias_(?P<bias>[a-z0-9]+))?(?P<rest>_\w+)?"
)
_TYPE = re.compile(r"float[48]_[a-z0-9]+(?:_x2)?|[^_]+", re.I)
_GEMMS = ("gemm", "gemmandbias", "gemmstridedbatched", "scaledgemm")


def recognises(source: Source) -> bool:
    return any(
        _VALIDATOR.match(line) or (_OPERATOR.search(line) and _SIGNATURE.search(line))
        for line in source.head
    )


def read(source: Source) -> Iterator[Entry | Skip]:
    goes_on = False  # whether the line above had more after its sizes
    for number, line in enumerate(source.lines, 1):
        if line.lstrip().startswith("#"):
            continue
        with located(place := f"line {number}"):
            if found := _OPERATOR.search(line):
                stops = _ENDS_IN_A_SIZE.search(line) is not None
                if stops and goes_on and number == len(source.lines):
                    yield Skip(place, "the record is cut short")
                else:
                    yield _entry(source, place, *found.groups())
                goes_on = not stops
            elif _SIGNATURE.search(line):
                raise TiletuneError(
                    "the operator is missing; begin the line like GemmTunableOp_Half_TN"
                )


def _entry(source: Source, place: str, operator: str, types: str, arguments: str) -> Entry | Skip:
    if operator.lower() not in _GEMMS:
        return Skip(place, f"{label(operator)}TunableOp is not a product that tiletune tunes")
    names = _TYPE.findall(re.sub(r"(?i)_[ntc]{2}$", "", types))
    if not names or not (call := _ARGUMENTS.fullmatch(arguments.lower())):
        raise TiletuneError(
            f"the signature {label(arguments)!r} is malformed; it should read like "
            f"tn_4096_16_1024, so mend or remove the line"
        )
    m, n, k, batch = (int(call[name] or 1) for name in ("m", "n", "k", "batch"))
    if 0 in (m, n, k, batch):
        return Skip(place, "the product is empty")
    bias = operator.lower() == "gemmandbias" or call["bias"] not in (None, "none")
    problem = from_blas(call["transposes"], m, n, k, batch=batch, bias=bias)

    a, b = list(call["transposes"])
    if call["ld"] not in (None, f"{m if a == 'n' else k}_{k if b == 'n' else n}_{m}"):
        source.note("some matrices are views with a wider stride; they are tuned as packed ones")
    scales = "row" if call["rowwise"] == "1" else "tensor"
    precision = of_operands(names[0], names[:2][-1], scales)
    if call["rest"]:
        precision = Precision(obstacle=f"the signature has the unknown part {label(call['rest'])}")
    if operator.lower() == "scaledgemm" and scales == "tensor":
        source.note("rw_0 is read as tensor scales; PyTorch logs block scales alike: see --scales")
    precision = with_other_types(source, precision, names[2] if len(names) > 2 else None)
    return Entry(place, problem, precision)
