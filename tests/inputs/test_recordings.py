"""A folder of an engine's recordings, as `--shapes` reads it."""

from dataclasses import replace

import pytest

from tiletune import Problem, TiletuneError
from tiletune.formats.recording import new_recording, write_recording
from tiletune.inputs.reading import read_problems

FP8 = {"dtype": "e4m3", "out_dtype": "f16"}
PROBLEMS = [
    Problem.gemm(1, 6144, 4096, dtype="f16", bias=True, name="qkv_proj", weight=10**10),
    *(Problem.gemm(24, 512, 256, scales=each, **FP8) for each in ("tensor", "row_tensor", "block")),
    Problem.moe(4096, 2048, 768, 128, 8, activation="swiglu_oai", bias=True),
    *(Problem.moe(16, 256, 128, 4, 8, scales=each, **FP8) for each in ("row_tensor", "block")),
]


def test_every_kind_of_layer_is_read_back_and_the_files_add_up(tmp_path):
    for problems in (PROBLEMS, PROBLEMS[1:]):
        write_recording(new_recording(tmp_path), problems)
    (tmp_path / "notes.json").write_text("not a recording")
    reading = read_problems([tmp_path])
    weights = {problem: problem.weight for problem in reading.problems}
    assert weights == dict.fromkeys(PROBLEMS, 2) | {PROBLEMS[0]: 10**10}
    assert reading.skipped == [] and len(reading.notes) == 1


def test_a_damaged_file_is_named(tmp_path):
    write_recording(file := new_recording(tmp_path), [replace(PROBLEMS[0], weight=1)])
    file.write_text(file.read_text()[:40])
    with pytest.raises(TiletuneError, match=f"{file.name}: .*malformed"):
        read_problems([tmp_path])
