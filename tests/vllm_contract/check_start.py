"""The entry point, the compiler's cache on disk, and starts that must change nothing."""

import subprocess
import sys

import numpy as np
import pytest
from cpu_engine import LLAMA, STEPS, Setup, Worker, assert_same_logits, recorded, run

from tiletune import Problem

CALLS = 9 * len(STEPS)


def test_a_cached_graph_never_calls_a_bundle_that_is_gone_or_has_changed(tmp_path):
    def start(*arguments, **options):
        (outcome,) = run(tmp_path, Setup(LLAMA, *arguments, compiled=True, **options))
        assert_same_logits(outcome, stock)
        return outcome.graphs_compiled, outcome.graphs_loaded, len(outcome.launched)

    (stock,) = run(tmp_path, Setup(LLAMA))
    assert start("first") == (1, 0, CALLS)
    assert start("first") == (0, 1, CALLS)
    assert start("second", slower_from=(2,)) == (0, 1, 9)
    assert start("third", [Problem.gemm(1, 1024, 256)]) == (1, 0, 2 * len(STEPS))
    assert start(tmp_path / "gone") == (1, 0, 0)
    assert start() == (0, 1, 0)
    assert start(record=tmp_path / "seen") == (0, 1, 0)
    assert sum(problem.weight for problem in recorded(tmp_path / "seen")) == CALLS


def test_a_cache_folder_that_the_user_names_is_not_shared_with_stock_graphs(tmp_path):
    named = {"compiled": True, "graph_folder": tmp_path / "graphs"}
    (stock,) = run(tmp_path, Setup(LLAMA, **named))
    (served,) = run(tmp_path, Setup(LLAMA, "bundle", **named))
    assert len(served.launched) == CALLS
    assert len(list(tmp_path.glob("graphs/tiletune-*/rank_0_0"))) == 1
    assert_same_logits(served, stock)


def test_only_the_first_start_with_a_bundle_times_it(tmp_path):
    first, again, changed = (run(tmp_path, Setup(LLAMA, name))[0] for name in ("a", "a", "b"))
    assert first.timed == changed.timed != [] and again.timed == []
    assert again.launched == first.launched


def _batch_invariant(patch):
    patch.setenv("VLLM_BATCH_INVARIANT", "1")


def _new_parameter(patch):
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod as Method

    from tiletune.integrations.vllm.layers import linear

    apply = Method.apply
    patch.setattr(
        Method, "apply", lambda self, layer, x, bias=None, out=None: apply(self, layer, x)
    )
    patch.setattr(linear, "_PLAIN_PRODUCTS", (Method.apply,))


def _moved_class(patch):
    """Only once the model is built, since vLLM itself needs it for that."""
    load = Worker.load_model

    def load_and_move(worker):
        load(worker)
        patch.delattr("vllm.v1.worker.workspace.WorkspaceManager")

    patch.setattr(Worker, "load_model", load_and_move)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"options": {"enable_lora": True}}, "does not support LoRA"),
        ({"prepare": _batch_invariant}, "does not support batch-invariant mode"),
        ({"prepare": _new_parameter}, "UnquantizedLinearMethod.apply takes layer, x, bias, out"),
        ({"prepare": _moved_class}, "lacks an interface that the plug-in needs (AttributeError"),
    ],
)
def test_one_message_says_why_nothing_is_taken(tmp_path, change, words):
    (stock,) = run(tmp_path, Setup(LLAMA, **change))
    (outcome,) = run(tmp_path, Setup(LLAMA, "bundle", **change))
    assert [level for level, _ in outcome.log] == ["ERROR"] and words in outcome.text
    assert outcome.launched == []
    assert all(map(np.array_equal, outcome.logits, stock.logits))


def test_the_gpu_worker_has_what_the_cpu_one_stands_for():
    from vllm.v1.worker import gpu_worker, worker_base

    assert issubclass(gpu_worker.Worker, worker_base.WorkerBase)
    assert {"load_model", "get_model"} <= vars(gpu_worker.Worker).keys()


def test_without_a_variable_vllm_imports_only_the_entry_point():
    script = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins(); "
        "print(*sorted(name for name in sys.modules if name.startswith('tiletune')))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].split() == [
        "tiletune",
        "tiletune.integrations",
        "tiletune.integrations.vllm",
    ]
