"""`tune space` and `tune emit`."""

import json as json_module
import sys
from pathlib import Path
from typing import Annotated

import typer

from tiletune.cli import options as o
from tiletune.errors import TiletuneError
from tiletune.space.enumeration import Space, enumerate_space
from tiletune.space.families import find_family, in_preference, legal_spaces, parse_config
from tiletune.space.keys import spell_extents
from tiletune.space.target import find_target

SpaceFile = Annotated[
    Path | None,
    typer.Option("--space", metavar="FILE", help="TOML that changes axes and adds constraints."),
]


def space(
    problem: o.Kind = "gemm",
    arch: o.Arch = "auto",
    shape: o.Shapes = None,
    groups: o.Groups = None,
    top_k: o.TopK = None,
    activation: o.Activation = None,
    batch: o.Batch = 1,
    dtype: o.Dtype = None,
    layout: o.Layout = None,
    side: o.Side = None,
    fill: o.Fill = None,
    diag: o.Diag = None,
    trans: o.Trans = False,
    conj: o.Conj = False,
    scales: o.Scales = None,
    out_dtype: o.OutDtype = None,
    weight_format: o.WeightFormat = None,
    fast_accum: o.FastAccum = False,
    op_class: o.OpClass = None,
    family: o.Families = None,
    space_file: SpaceFile = None,
    json: o.Json = False,
) -> None:
    """Count a space, and what each rule removed."""
    from tiletune.cli.printing import print_json
    from tiletune.space.space_file import read_space

    problems = o.make_problems(
        problem,
        shape,
        groups,
        top_k=top_k,
        activation=activation,
        batch=batch,
        dtype=dtype,
        layout=layout,
        side=side,
        fill=fill,
        diag=diag,
        trans=trans,
        conj=conj,
        scales=scales,
        out_dtype=out_dtype,
        weight_format=weight_format,
        fast_accum=fast_accum,
    )
    if arch == "auto":
        from tiletune.runner.machine import find_machine

        target = find_machine().target
    else:
        target = find_target(arch)
    narrowed = o.narrowed_axes(op_class)
    user = read_space(space_file) if space_file else None
    for each in problems if shape else problems[:1]:
        legal_spaces(each, target, family or (), narrowed, user)  # refuses if all are empty
        for name in family or _families_to_show(each.kind, in_preference(target, narrowed, user)):
            found = enumerate_space(find_family(name), each, target, narrowed, user)
            if json:
                print_json([each.to_row() | _summary(found)])
            else:
                _print_space(f"{name}, {target.arch}, {each}", found)


def _families_to_show(kind: str, names: list[str]) -> list[str]:
    """Whole layers and single products have families of their own."""
    if kind == "moe":
        return [name for name in names if kind in find_family(name).kinds]
    return [name for name in names if tuple(find_family(name).kinds) != ("moe",)]


def _summary(found: Space) -> dict[str, object]:
    return {
        "arch": found.target.arch,
        "family": found.family.name,
        "total": found.total,
        "legal": len(found.kernels),
        "axes": found.axes,
        "removed": dict(found.pruning.counts.most_common()),
    }


def _print_space(title: str, found: Space) -> None:
    from tiletune.cli.printing import print_grid

    print(f"{title}: {len(found.kernels):,} legal kernels of {found.total:,}\n")
    if found.kernels:
        launch = found.family.config_type.names("launch")
        axes = [
            (name, "launch" if name in launch else "build", " ".join(map(str, values)))
            for name, values in found.axes.items()
        ]
        print_grid(("axis", "set at", "values"), axes)
        print()
    removed = [
        (rule, f"{count:,}", found.pruning.examples[rule])
        for rule, count in found.pruning.counts.most_common()
    ]
    print_grid(("rule", ">removed", "for example"), removed)
    print()


def emit(
    keys: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KEY=VALUE...",
            help="Such as tile=128x128x32 stages=4, or the JSON in a table's config column.",
        ),
    ] = None,
) -> None:
    """Print a kernel's source."""
    from tiletune.codegen.render import render
    from tiletune.space.verdict import check_keys

    given = read_keys(keys or [])
    verdict = check_keys(given)
    if not verdict.legal:
        print("This configuration is illegal:", file=sys.stderr)
        for reason in verdict.reasons:
            print(f"  {reason.rule}: {reason.message}", file=sys.stderr)
        raise typer.Exit(1)
    config, _ = parse_config(given)
    print(render(find_family(config.family), [config]), end="")


def read_object(text: str) -> dict[str, object]:
    """A JSON object of keys. A list of numbers is a shape."""
    try:
        found = json_module.loads(text)
    except (ValueError, RecursionError) as error:
        raise TiletuneError(f"the JSON is malformed ({error}); quote it whole") from None
    if not isinstance(found, dict):
        raise TiletuneError('the JSON is no object; write, for example, {"tile": "128x128x32"}')
    return {
        key: spell_extents(value) if isinstance(value, list) else value
        for key, value in found.items()
    }


def read_keys(words: list[str]) -> dict[str, object]:
    """Later words override earlier ones."""
    keys: dict[str, object] = {}
    for word in words:
        if word.lstrip().startswith("{"):
            keys |= read_object(word)
        elif "=" in word:
            key, _, value = word.partition("=")
            keys[key.strip().lower()] = value
        else:
            raise TiletuneError(f"{word!r} is no KEY=VALUE; write, for example, tile=128x128x32")
    return keys
