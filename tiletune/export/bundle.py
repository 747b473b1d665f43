"""Writing a bundle."""

import hashlib
import json
import os
import secrets
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pyarrow as pa

import tiletune
from tiletune.codegen.artifact import Artifact
from tiletune.codegen.render import render, render_launcher, render_text
from tiletune.codegen.toolchain import find_host_compiler
from tiletune.errors import TiletuneError
from tiletune.export.binaries import build_all, require_as_timed
from tiletune.export.budget import within_budget
from tiletune.export.dispatch_file import Builds, dispatch_text
from tiletune.export.gaps import fill_gaps
from tiletune.export.routes import plan_products
from tiletune.export.winners import Tuned, read_tuned
from tiletune.formats.encoders import ENCODERS
from tiletune.formats.run_folder import BEST_FILE, FORMAT_VERSION, find_table
from tiletune.serving.bundle import DISPATCH_FILE, LIBRARY_FILE, MANIFEST_FILE, is_bundle
from tiletune.space.config import Config
from tiletune.space.families import find_family
from tiletune.studies.storage.recovery import catch_up
from tiletune.system.atomic_files import replace_file

_HEADER, _LIBRARY_SOURCE = "include/tiletune.h", "sources/libtiletune.cpp"
_FIXED_SOURCES = {
    _HEADER: "bundle/tiletune.h.j2",
    _LIBRARY_SOURCE: "bundle/library.cpp.j2",
    "example.c": "bundle/example.c.j2",
}
_LIBRARY_FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-s")
_ENTRIES = {"kernels", "sources", "include", "lib", "example.c", "example"}
_ENTRIES |= {BEST_FILE, DISPATCH_FILE, MANIFEST_FILE}


def export_bundle(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    max_kernels: int | None = None,
) -> Path:
    """As `tune export --format bundle`, which cannot know a family from `add_family`.

    Args:
        run: The folder of a run, or its `best.parquet`.
        out: The bundle's folder, which is returned; by default `bundle` in the run's.
        max_kernels: Keep only so many kernels, those that lose least.

    Raises:
        TiletuneError: The run was not measured, or its kernels cannot be had as they were timed.
    """
    catch_up(Path(run))
    source = find_table(Path(run))
    tuned, folder = read_tuned(source), source.with_name("bundle") if out is None else Path(out)
    if max_kernels is not None:
        tuned = within_budget(tuned, max_kernels)
    write_bundle(tuned, folder, note=lambda line: None)
    return folder


def write_bundle(tuned: Tuned, out: Path, note: Callable[[str], None]) -> str:
    """Put a bundle in the place of `out`, whole or not at all, and say what it holds."""
    _require_replaceable(out)
    require_as_timed(tuned, [winner.config for winner in tuned.winners])  # before any new timing
    tuned = fill_gaps(tuned, note)
    chosen, products = tuned.winners, plan_products(tuned)
    configs = {r.config.kernel_name: r.config for product in products for r in product.routes}
    built = build_all(tuned, list(configs.values()))

    files, builds = _binaries(built)
    files[DISPATCH_FILE] = dispatch_text(str(chosen[0].row["device"]), files, builds, products)
    files[BEST_FILE] = _table(tuned, built[tuned.target.capability])
    files |= {name: source.encode() for name, source in _sources(list(configs.values())).items()}
    files[LIBRARY_FILE] = _compile_library(files)
    manifest = {
        "format_version": FORMAT_VERSION,
        "tiletune_version": tiletune.__version__,
        "sha256": {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)},
    }
    _replace_folder(out, files | {MANIFEST_FILE: json.dumps(manifest, indent=1).encode() + b"\n"})

    return (
        f"{_counted(len(configs), 'kernel')} for {_counted(len(chosen), 'problem')}, built for "
        f"{' and '.join(f'sm{each}' for each in sorted(built))}, "
        f"{sum(map(len, files.values())) / 1e6:.1f} MB."
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _binaries(built: Mapping[int, Mapping[str, Artifact]]) -> tuple[dict[str, bytes], Builds]:
    """They keep the cache's names, the hashes of their bytes, which a loader cannot confuse."""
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


def _table(tuned: Tuned, for_target: Mapping[str, Artifact]) -> bytes:
    rows = [
        {**timing.row, "target_hash": for_target[timing.kernel].hash} for timing in tuned.winners
    ]
    return ENCODERS["parquet"](pa.Table.from_pylist(rows, schema=tuned.best.schema))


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


def _require_replaceable(out: Path) -> None:
    if not out.exists():
        return
    present = {entry.name for entry in out.iterdir()} if out.is_dir() else {out.name}
    if foreign := present - (_ENTRIES if is_bundle(out) else set()):
        raise TiletuneError(
            f"{out} exists, and {min(foreign)} is no part of a bundle; give --out a new folder"
        )


def _replace_folder(out: Path, files: Mapping[str, bytes]) -> None:
    out = out.resolve()
    draft, old = (out.with_name(f".{out.name}.{secrets.token_hex(4)}.tmp") for _ in range(2))
    try:
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            replace_file(draft / name, content)
        if out.exists():
            out.rename(old)
        draft.rename(out)
    finally:
        if old.exists() and not out.exists():
            old.rename(out)
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
