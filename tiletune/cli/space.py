"""`tune space` and `tune emit`."""

import json as json_module
import sys
from typing import Annotated

import typer

from tiletune.cli import options as o
from tiletune.errors import TiletuneError
from tiletune.space.enumeration import Space, enumerate_space
from tiletune.space.families import FAMILIES, find_family, legal_spaces, parse_config
from tiletune.space.rules import broken_rules
from tiletune.space.target import find_target


def space(
    problem: o.Kind = "gemm",
    arch: o.Arch = "auto",
    shape: o.Shapes = None,
    groups: o.Groups = None,
    batch: o.Batch = 1,
    dtype: o.Dtype = None,
    layout: o.Layout = None,
    side: o.Side = None,
    fill: o.Fill = None,
    diag: o.Diag = None,
    trans: o.Trans = False,
    scales: o.Scales = None,
    fast_accum: o.FastAccum = False,
    op_class: o.OpClass = None,
    family: o.Families = None,
    json: o.Json = False,
) -> None:
    """Count a space, and what each rule removed."""
    from tiletune.cli.printing import print_json

    problems = o.make_problems(
        problem,
        shape,
        groups,
        batch=batch,
        dtype=dtype,
        layout=layout,
        side=side,
        fill=fill,
        diag=diag,
        trans=trans,
        scales=scales,
        fast_accum=fast_accum,
    )
    if arch == "auto":
        from tiletune.studies.machine import find_machine

        target = find_machine().target
    else:
        target = find_target(arch)
    narrowed = o.narrowed_axes(op_class)
    for each in problems if shape else problems[:1]:
        legal_spaces(each, target, family or (), narrowed)  # refuses if all are empty
        for name in family or FAMILIES:
            found = enumerate_space(find_family(name), each, target, narrowed)
            if json:
                print_json([each.to_row() | _summary(found)])
            else:
                _print_space(f"{name}, {target.arch}, {each}", found)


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

    config, target = parse_config(read_keys(keys or []))
    family = find_family(config.family)
    if reasons := broken_rules(family.rules, config, target):
        print("This configuration is illegal:", file=sys.stderr)
        for reason in reasons:
            print(f"  {reason.rule}: {reason.message}", file=sys.stderr)
        raise typer.Exit(1)
    print(render(family, [config]), end="")


def read_keys(words: list[str]) -> dict[str, object]:
    """Later words override earlier ones."""
    keys: dict[str, object] = {}
    for word in words:
        if word.lstrip().startswith("{"):
            try:
                keys |= json_module.loads(word)
            except ValueError as error:
                raise TiletuneError(f"the JSON is malformed ({error}); quote it whole") from None
        elif "=" in word:
            key, _, value = word.partition("=")
            keys[key.strip().lower()] = value
        else:
            raise TiletuneError(f"{word!r} is no KEY=VALUE; write, for example, tile=128x128x32")
    return keys
