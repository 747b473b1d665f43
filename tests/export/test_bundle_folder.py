"""Exporting into a folder again: the user's files, other folders, and a process that dies."""

import hashlib
import itertools
import json
import shutil
from pathlib import Path

import pytest

from tiletune import TiletuneError
from tiletune.export.bundle_folder import write_bundle_files
from tiletune.serving.bundle import check_bundle, is_bundle

USERS = {"example": b"built", "lib/mine.so": b"mine", "kernels/sm90/notes.txt": b"", ".git/x": b"x"}


def bundle_files(version):
    names = ("best.parquet", "lib/libtiletune.so", "example.c", f"kernels/sm90/k{version}.cubin")
    files = {name: f"{name} {version}".encode() for name in names}
    files["dispatch.txt"] = b"tiletune 1 %d\n" % version
    sums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = {"format_version": 1, "tiletune_version": "0.1.0", "sha256": sums}
    return files | {"bundle.json": json.dumps(manifest).encode()}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_exporting_again_replaces_our_files_and_keeps_the_users(tmp_path):
    write_bundle_files(tmp_path, bundle_files(1))
    put(tmp_path, USERS)
    assert write_bundle_files(tmp_path, bundle_files(2)) == {}
    assert contents(tmp_path) == bundle_files(2) | USERS


def test_an_edited_file_is_kept_under_another_name(tmp_path):
    for version in (1, 2):
        write_bundle_files(tmp_path, bundle_files(version))
        put(tmp_path, {"example.c": b"edit %d" % version})
    moved = write_bundle_files(tmp_path, bundle_files(3))
    assert moved == {tmp_path / "example.c": tmp_path / "example.c.old2"}
    edits = {"example.c.old1": b"edit 1", "example.c.old2": b"edit 2"}
    assert contents(tmp_path) == bundle_files(3) | edits


def test_a_bundle_with_a_damaged_manifest_can_be_exported_again(tmp_path):
    put(tmp_path, bundle_files(1) | {"bundle.json": b"{"})
    write_bundle_files(tmp_path, bundle_files(1))
    assert contents(tmp_path) == bundle_files(1) | {"bundle.json.old1": b"{"}


@pytest.mark.parametrize(
    "files",
    [
        {"bundle.json": b'{"name": "my app"}', "lib/app.js": b"code"},
        {"bundle.json": b'{"sha256": {"lib/a.so": "0"}}', "dispatch.txt": b"trucks"},
        {"study.journal": b"", "best.parquet": b"winners"},
        bundle_files(1) | {"study.journal": b""},
        {"best.parquet": b"winners"},
    ],
)
def test_a_folder_that_is_no_bundle_is_refused(tmp_path, files):
    put(tmp_path, files)
    with pytest.raises(TiletuneError, match="give --out a new folder"):
        write_bundle_files(tmp_path, bundle_files(2))
    assert contents(tmp_path) == files


@pytest.mark.parametrize("before", [{}, bundle_files(1) | USERS], ids=["new", "again"])
def test_an_export_that_dies_at_any_step_leaves_no_half_bundle(tmp_path, monkeypatch, before):
    """A copy of the folder, taken before each change to it, is what a kill would leave."""
    folder, numbers = tmp_path / "bundle", itertools.count()
    put(folder, before)

    def copying_first(change):
        def changed(*arguments, **options):
            shutil.copytree(folder, tmp_path / f"killed{next(numbers)}")
            return change(*arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        patch.setattr("os.fsync", lambda descriptor: None)
        write_bundle_files(folder, bundle_files(2))

    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    assert next(numbers) > 2 * len(bundle_files(2))
    for killed in tmp_path.glob("killed*"):
        left = {k: v for k, v in contents(killed).items() if not k.startswith(".tiletune-draft")}
        if left != before:
            assert is_bundle(killed)
            assert "dispatch.txt" not in left
            with pytest.raises(TiletuneError, match="export it again"):
                check_bundle(killed)
        write_bundle_files(killed, bundle_files(3))
        assert contents(killed) == bundle_files(3) | (USERS if before else {})
