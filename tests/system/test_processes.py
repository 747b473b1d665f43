"""No process outlives the run that started it."""

import subprocess
import sys
import time

import psutil


def test_grandchildren_die_with_a_killed_parent():
    script = (
        "from tiletune.system.processes import ProcessGroup\n"
        "group = ProcessGroup()\n"
        "group.start(['sh', '-c', 'sleep 60 & echo $!; wait']).wait()\n"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        grandchild = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    deadline = time.monotonic() + 10
    while grandchild.is_running() and grandchild.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.02)
