import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_both_distributions_declare_it():
    for folder in (ROOT, ROOT / "serving"):
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        assert project["entry-points"] == {
            "vllm.general_plugins": {"tiletune": "tiletune.integrations.vllm:register"}
        }


def test_without_a_variable_it_imports_nothing_more(monkeypatch):
    monkeypatch.setenv("TILETUNE_BUNDLE", "")
    monkeypatch.delenv("TILETUNE_RECORD", raising=False)
    script = (
        "import sys, tiletune.integrations.vllm as plugin; plugin.register(); print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    names = done.stdout.split()
    assert {name for name in names if name.startswith(("tiletune", "torch", "pyarrow"))} == {
        "tiletune",
        "tiletune.integrations",
        "tiletune.integrations.vllm",
    }


def test_a_vllm_without_the_worker_gets_one_message(monkeypatch, caplog):
    from tiletune.integrations.vllm import log, register

    monkeypatch.setenv("TILETUNE_BUNDLE", "bundle")
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.worker_base", None)
    monkeypatch.setattr(log, "version", lambda name: "9.9")
    register()
    (message,) = caplog.messages
    assert "vLLM 9.9 lacks an interface" in message and "use vLLM 0.26.0 or" in message
