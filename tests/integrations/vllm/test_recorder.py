"""From an engine's calls to the problems of `tune run --shapes seen`."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tiletune import TiletuneError
from tiletune.inputs.reading import read_problems

torch = pytest.importorskip("torch")

from plugin_engine import Engine  # noqa: E402

from tiletune.integrations.vllm import recorder, startup  # noqa: E402

KILLED = """
import os, signal, sys, time
from pathlib import Path

import torch
from plugin_engine import Engine
from tiletune.integrations.vllm import recorder, startup

folder, is_busy = Path(sys.argv[1]), sys.argv[2] == "busy"
torch.cuda.is_current_stream_capturing, recorder.SAVE_EVERY_S = bool, 0.01 if is_busy else 1000
startup.start(engine := Engine(folder), None, folder)
engine.step(4)
for _ in range(1000):
    if any("wide" in file.read_text() for file in folder.glob("*.json")):
        break
    time.sleep(0.01)
    engine.step(int(is_busy))
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def begin(monkeypatch, tmp_path):
    """Starts an engine that records into `seen`, with graphs that hold nothing."""

    class Graph:
        capturing = False

        def capture_begin(self):
            Graph.capturing = True

        def capture_end(self):
            Graph.capturing = False

        def replay(self):
            pass

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: Graph.capturing)
    monkeypatch.setattr(recorder.atexit, "register", id)

    def begin(folder=tmp_path / "seen"):
        startup.start(engine := Engine(tmp_path), None, folder)
        return engine, engine.shut_down

    return begin


def calls(folder, name="wide"):
    return {p.m: p.weight for p in read_problems([folder]).problems if p.name == name}


def test_processes_add_up_and_sizes_fall_into_buckets(begin, tmp_path):
    for sizes in ([0, 1, 24, 24, 50], [1, 25, 70, 90, 400]):
        engine, stop = begin()
        for tokens in sizes:
            engine.step(tokens)
        stop()
    seen = tmp_path / "seen"
    assert calls(seen) == {1: 2, 24: 3, 64: 2, 100: 2}
    assert calls(seen, "up") == {1: 4, 24: 6, 64: 4, 100: 4}
    assert read_problems([seen]).notes == [
        f"Read {seen} as an engine's recording, from 2 processes."
    ]


def test_a_graph_counts_at_every_replay_and_not_at_its_capture(begin, tmp_path):
    engine, stop = begin()
    for tokens, replays in ((8, 5), (24, 0), (2, 1)):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        engine.step(tokens)
        graph.capture_end()
        for _ in range(replays):
            graph.replay()
    engine.step(8)
    stop()
    assert calls(tmp_path / "seen") == {8: 6, 2: 1}


@pytest.mark.slow
@pytest.mark.parametrize("load", ["busy", "idle"])
def test_a_kill_keeps_what_was_saved(tmp_path, monkeypatch, load):
    tests = Path(__file__).parents[2]
    monkeypatch.setenv("PYTHONPATH", f"{tests.parent}:{tests / 'support'}")
    command = [sys.executable, "-c", KILLED, tmp_path, load]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    counted = calls(tmp_path)
    if load == "busy":  # as many steps of one token as came before the save
        counted.pop(1, None)
    assert counted == {4: 1}


def test_a_folder_that_cannot_be_made_gives_one_message(begin, tmp_path, caplog):
    (tmp_path / "file").touch()
    engine, _ = begin(tmp_path / "file/seen")
    assert engine.redirected() == []
    assert len(caplog.messages) == 1 and "set TILETUNE_RECORD to a writable" in caplog.text


def test_a_failed_write_is_made_up_for_later(begin, tmp_path, caplog):
    engine, stop = begin()
    (tmp_path / "seen").rmdir()
    for _ in range(2):
        engine.step(1)
        stop()
    assert caplog.text.count("cannot write") == 1
    (tmp_path / "seen").mkdir()
    stop()
    assert calls(tmp_path / "seen") == {1: 2}


def test_a_folder_without_a_recording_is_refused(begin, tmp_path):
    begin()[1]()
    with pytest.raises(TiletuneError, match=r"no config\.json and no recording"):
        read_problems([tmp_path / "seen"])


@pytest.mark.slow
def test_the_command_reads_the_folder(begin, tune):
    engine, stop = begin()
    engine.step(16)
    stop()
    done = tune("shapes", "seen", "--json")
    rows = map(json.loads, done.stdout.splitlines())
    assert [(row["m"], row["n"], row["weight"]) for row in rows] == [(16, 16, 2), (16, 48, 1)]
