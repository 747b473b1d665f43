"""Sharing cores and memory among compilers."""

import time
from concurrent.futures import ThreadPoolExecutor

from tiletune.system import resources


def test_compilers_wait_for_memory(monkeypatch):
    monkeypatch.setattr(resources, "usable_memory_bytes", lambda: 10)
    budget, running, seen = resources.MemoryBudget(), [], []

    def compile_with(size):
        with budget.lend(size):
            running.append(size)
            seen.append(list(running))
            time.sleep(0.02)
            running.remove(size)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(compile_with, [4, 4, 4, 30, 6, 1]))
    assert len(seen) == 6
    assert all(sum(sizes) <= 10 or sizes == [30] for sizes in seen)


def test_jobs_are_bounded_by_cores_and_by_memory(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 16)
    monkeypatch.setattr(resources, "usable_memory_bytes", lambda: 10 << 30)
    assert [resources.parallel_jobs(gib << 30) for gib in (64, 2)] == [1, 5]
    assert resources.parallel_jobs(1 << 20) == 16
