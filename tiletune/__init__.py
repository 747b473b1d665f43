"""tiletune finds the fastest correct GEMM, grouped GEMM or TRMM kernel for a shape and a GPU.

The names in `__all__` are the public interface. They load on first use, so that an engine that
calls `load` never imports the tuning machinery.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tiletune.errors import TiletuneError
    from tiletune.export.bundle import export_bundle
    from tiletune.serving.packed_weights import PackedWeights
    from tiletune.serving.packing import pack, widen
    from tiletune.serving.plan import Plan
    from tiletune.space.families.custom import add_family
    from tiletune.space.problem import Problem
    from tiletune.space.rules import problem_rule, rule
    from tiletune.studies.tuning.run import TuneResult, tune
    from tiletune.table import Table, load

__version__ = "0.2.0"
__all__ = [
    "PackedWeights",
    "Plan",
    "Problem",
    "Table",
    "TiletuneError",
    "TuneResult",
    "add_family",
    "export_bundle",
    "load",
    "pack",
    "problem_rule",
    "rule",
    "tune",
    "widen",
]

_HOMES = {
    "PackedWeights": "serving.packed_weights",
    "Plan": "serving.plan",
    "Problem": "space.problem",
    "Table": "table",
    "TiletuneError": "errors",
    "TuneResult": "studies.tuning.run",
    "add_family": "space.families.custom",
    "export_bundle": "export.bundle",
    "load": "table",
    "pack": "serving.packing",
    "problem_rule": "space.rules",
    "rule": "space.rules",
    "tune": "studies.tuning.run",
    "widen": "serving.packing",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tiletune' has no attribute {name!r}")
    try:
        return getattr(import_module(f"tiletune.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        from tiletune.errors import TiletuneError

        raise TiletuneError(
            f"tiletune.{name} needs {error.name}, which is not installed. An install for serving "
            f"lacks the tuner; for that, run `pip install .` in another environment"
        ) from error
