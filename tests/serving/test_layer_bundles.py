"""What is stored for the problems that format 1 cannot express, and the routes of a layer."""

import json
import subprocess
from dataclasses import replace

import pytest
from made_up_runs import FEW_WGMMA, made_up_run
from moe_example import compile_moe_example

import tiletune
from tiletune import Problem, TiletuneError
from tiletune.export.header import cutlass_header
from tiletune.export.nanoflow import nanoflow_tags
from tiletune.export.routes import plan_products
from tiletune.export.winners import read_tuned
from tiletune.formats.run_folder import VERSION_KEY
from tiletune.formats.table_reading import read_table
from tiletune.serving.library import Library
from tiletune.studies.storage.store import Store

FEW_MOE = {"tile_n": (16, 64), "cluster_m": (1,), "gather": (True,), "staged_store": (False,)}
FEW_MOE |= {"up_tile_m": (64,), "down_tile_m": (64,), "down_schedule": ("pingpong",)}
LAYER = Problem.moe(1, 256, 128, 8, 4)
FP8 = Problem.gemm(16, 256, 256, dtype="e4m3")


def run_of(folder, problems, **options):
    def narrowed(problem):
        return FEW_MOE if problem.kind == "moe" else FEW_WGMMA

    return made_up_run(folder, problems, "sm90", narrowed, **options)


@pytest.mark.parametrize(
    ("problem", "is_new"),
    [
        (FP8, False),
        (replace(FP8, out_dtype="f16"), True),
        (replace(FP8, scales="row_tensor"), True),
        (replace(FP8, scales="block"), True),
        (LAYER, True),
    ],
    ids=str,
)
def test_files_have_the_lowest_version_that_holds_their_problems(tmp_path, problem, is_new):
    folder = run_of(tmp_path / "run", [problem], trials=1)
    for name in ("best.parquet", "trials.parquet"):
        table = read_table(folder / name)
        assert int(table.schema.metadata[VERSION_KEY.encode()]) == 1 + is_new
        assert Problem.from_row(table.to_pylist()[0]) == problem
    with Store(tmp_path / "study") as store:
        study = store.new_study(problem, {"arch": "sm90", "device": "a GPU"}, 1.0)
        assert study.header.format_version == (3 if is_new else 1)


@pytest.mark.parametrize("tokens", [1, 2])
def test_a_layer_that_won_unsorted_is_sorted_for_more_tokens(tmp_path, tokens):
    tuned = read_tuned(run_of(tmp_path, [replace(LAYER, m=tokens)], trials=1) / "best.parquet")
    (winner,) = tuned.winners
    won, other = (replace(winner, config=winner.config.changed({"sort": s})) for s in (0, 1))
    (product,) = plan_products(
        replace(tuned, winners=(won,), timings=(won,), other_launches=(other,))
    )
    routes = {m: next(r for r in product.routes if r.holds(m)) for m in (tokens, 9, 40)}
    assert [route.config.sort for route in routes.values()] == [0, 1, 1]


def test_exports_for_cutlass_refuse_a_layer_by_name(tmp_path):
    tuned = read_tuned(run_of(tmp_path, [LAYER], trials=1) / "best.parquet")
    for export in (cutlass_header, nanoflow_tags):
        with pytest.raises(TiletuneError, match=r"moe 1x128x256 .* moe kernel.* no CUTLASS"):
            export(tuned)


@pytest.mark.compiler
def test_a_bundle_with_a_layer_has_version_2_and_links_with_the_example(tmp_path):
    layer = replace(LAYER, m=16)
    bundle = tiletune.export_bundle(run_of(tmp_path / "run", [layer], trials=1, hashed=True))
    assert json.loads((bundle / "bundle.json").read_text())["format_version"] == 2
    assert (bundle / "dispatch.txt").read_text().startswith("tiletune 2 ")
    library = Library(bundle)
    assert all(library.plan(replace(layer, m=m)) for m in (1, 16, 27))
    assert not library.plan(replace(layer, top_k=2))
    done = subprocess.run([compile_moe_example(bundle, tmp_path)], capture_output=True, text=True)
    assert "usage: moe_layer" in done.stderr
