"""Runs `python -m tiletune` in forks of one process that has imported the large libraries.

Importing them takes two seconds, which is most of a short command. Each fork still imports
tiletune itself, and has its own folder, environment, output and exit status.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = (
    *("jinja2", "matplotlib.figure", "optuna", "pandas", "pyarrow.parquet", "rich.progress"),
    *("scipy.stats", "sklearn.ensemble", "sklearn.gaussian_process", "typer"),
)
TIMEOUT_S = 600


class ForkServer(subprocess.Popen):
    def __init__(self):
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        super().__init__([sys.executable, "-P", __file__], text=True, **pipes)

    def run(self, words, cwd, environment):
        """As `subprocess.run` with captured text."""
        with tempfile.TemporaryDirectory() as folder:
            outputs = [Path(folder, name) for name in ("stdout", "stderr")]
            request = [words, str(cwd), environment, list(map(str, outputs))]
            print(json.dumps(request), file=self.stdin, flush=True)
            status = int(self.stdout.readline())
            return subprocess.CompletedProcess(words, status, *map(Path.read_text, outputs))


def serve():
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()  # or each fork would copy every page as it collects garbage
    for line in sys.stdin:
        if not (child := os.fork()):
            return become_the_command(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    return None


def become_the_command(words, cwd, environment, outputs):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = words
    signal.alarm(TIMEOUT_S)
    runpy.run_module("tiletune", run_name="__main__")


if __name__ == "__main__":
    serve()
