"""The vLLM plug-in. Every vLLM process imports this module, so it imports nothing heavy."""

import os
from pathlib import Path


def register() -> None:
    """The `vllm.general_plugins` entry point. It does nothing unless a variable names a folder."""
    bundle, recording = (
        Path(value).absolute() if (value := os.environ.get(name)) else None
        for name in ("TILETUNE_BUNDLE", "TILETUNE_RECORD")
    )
    if bundle or recording:
        from tiletune.integrations.vllm.hook import run_after_loading

        run_after_loading(bundle, recording)
