"""Builds a bundle: the kernels of a run, their dispatch table, and a C library."""

import hashlib
import json
import os
import subprocess
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pyarrow as pa

import tiletune
from tiletune.codegen.artifact import Artifact
from tiletune.codegen.render import render, render_launcher, render_text
from tiletune.codegen.toolchain import find_host_compiler
from tiletune.errors import TiletuneError
from tiletune.export.binaries import build_all
from tiletune.export.budget import within_budget
from tiletune.export.bundle_folder import require_bundle_folder, write_bundle_files
from tiletune.export.dispatch_file import Builds, dispatch_text, join_dispatch_texts
from tiletune.export.routes import plan_products
from tiletune.export.trmm_routes import with_near_trmms
from tiletune.export.winners import Tuned, read_tuned
from tiletune.formats.encoders import ENCODERS
from tiletune.formats.fleet import FLEET_FORMAT, join_tables
from tiletune.formats.run_folder import BEST_FILE, version_for
from tiletune.serving.bundle import DISPATCH_FILE, LIBRARY_FILE, MANIFEST_FILE
from tiletune.space.config import Config
from tiletune.space.families import find_family
from tiletune.studies.storage.recovery import current_tables

_HEADER, _LIBRARY_SOURCE = "include/tiletune.h", "sources/libtiletune.cpp"
_FIXED_SOURCES = {
    _HEADER: "bundle/tiletune.h.j2",
    _LIBRARY_SOURCE: "bundle/library.cpp.j2",
    "example.c": "bundle/example.c.j2",
}
_LIBRARY_FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-s")


def export_bundle(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    max_kernels: int | None = None,
) -> Path:
    """Export a run as a bundle, as `tune export --format bundle` does.

    Unlike the command, it also knows the families that this program added with `add_family`.

    Args:
        run: The folder of a run, or its `best.parquet`.
        out: The bundle's folder, which is returned; by default `bundle` in the run's.
        max_kernels: Keep only so many kernels for each GPU, those that lose least.

    Raises:
        TiletuneError: The run was not measured, or its kernels cannot be had as they were timed.
    """
    run = Path(run)
    runs = [read_tuned(table) for table in current_tables(run)]
    folder = Path(out) if out is not None else (run if run.is_dir() else run.parent) / "bundle"
    if max_kernels is not None:
        runs = [within_budget(tuned, max_kernels) for tuned in runs]
    write_bundle(runs, folder, note=lambda line: warnings.warn(line, stacklevel=4))
    return folder


def write_bundle(runs: Sequence[Tuned], out: Path, note: Callable[[str], None]) -> str:
    """Write a bundle of each GPU's run to the folder `out`; return a sentence on what it holds."""
    require_bundle_folder(out)
    files: dict[str, bytes] = {}
    sections, tables, shipped, capabilities = [], [], set[str](), set[int]()
    # The library takes the first section that suits a GPU, so the newest targets come first.
    for tuned in sorted(runs, key=lambda run: (-run.target.capability, run.timed_on)):
        products = with_near_trmms(tuned, plan_products(tuned))
        configs = {r.config.kernel_name: r.config for product in products for r in product.routes}
        built = build_all(tuned, list(configs.values()))
        binaries, builds = _binaries(built)
        device = str(tuned.winners[0].row["device"])
        sections.append(dispatch_text(device, binaries, builds, products))
        tables.append(_table(tuned, built[tuned.target.capability]))
        files |= binaries
        files |= {name: text.encode() for name, text in _sources(list(configs.values())).items()}
        shipped.update(configs)
        capabilities.update(built)

    problems = {winner.problem for tuned in runs for winner in tuned.winners}
    version = max(version_for(problems), FLEET_FORMAT if runs[1:] else 1)
    files[DISPATCH_FILE] = join_dispatch_texts(sections, version)
    files[BEST_FILE] = ENCODERS["parquet"](join_tables(tables))
    files[LIBRARY_FILE] = _compile_library(files)
    manifest = {
        "format_version": version,
        "tiletune_version": tiletune.__version__,
        "sha256": {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)},
    }
    files[MANIFEST_FILE] = json.dumps(manifest, indent=1).encode() + b"\n"
    for path, kept in write_bundle_files(out, files).items():
        note(f"{path} was not as tiletune wrote it, and is kept as {kept.name}.")

    gpus = f" on {len(runs)} GPUs" if runs[1:] else ""
    return (
        f"{_counted(len(shipped), 'kernel')} for {_counted(len(problems), 'problem')}{gpus}, "
        f"built for {' and '.join(f'sm{each}' for each in sorted(capabilities))}, "
        f"{sum(map(len, files.values())) / 1e6:.1f} MB."
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _binaries(built: Mapping[int, Mapping[str, Artifact]]) -> tuple[dict[str, bytes], Builds]:
    """Collect the binaries. Each is named by its hash, so that a loader cannot confuse two."""
    files: dict[str, bytes] = {}
    builds: dict[str, dict[int, tuple[str, str | None]]] = defaultdict(dict)

    def add(path: str, capability: int) -> str:
        name = f"kernels/sm{capability}/{Path(path).name}"
        if name not in files:
            files[name] = Path(path).read_bytes()
        return name

    for capability, artifacts in built.items():
        for kernel, artifact in artifacts.items():
            image = artifact.image and add(artifact.image, capability)
            builds[kernel][capability] = add(artifact.library, capability), image
    return files, builds


def _table(tuned: Tuned, for_target: Mapping[str, Artifact]) -> pa.Table:
    rows = [
        {**timing.row, "target_hash": for_target[timing.kernel].hash} for timing in tuned.winners
    ]
    return pa.Table.from_pylist(rows, schema=tuned.best.schema)


def _sources(configs: Sequence[Config]) -> dict[str, str]:
    sources = {name: render_text(template) for name, template in _FIXED_SOURCES.items()}
    for config in configs:
        family = find_family(config.family)
        sources[f"sources/{config.kernel_name}.cu"] = render(family, [config])
        if family.launcher:
            sources[f"sources/{family.name}_launcher.cu"] = render_launcher(family.launcher)
    return sources


def _compile_library(files: Mapping[str, bytes]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tiletune-") as folder:
        source, header, library = (Path(n).name for n in (_LIBRARY_SOURCE, _HEADER, LIBRARY_FILE))
        Path(folder, source).write_bytes(files[_LIBRARY_SOURCE])
        Path(folder, header).write_bytes(files[_HEADER])
        command = [str(find_host_compiler()[0]), *_LIBRARY_FLAGS, source, "-o", library, "-ldl"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise TiletuneError(
                f"cannot build the bundle's library: {done.stderr.strip()[-600:]}\n"
                f"Run `tune doctor`"
            )
        return Path(folder, library).read_bytes()
