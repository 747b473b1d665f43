"""Starts the plug-in in each worker, between loading the model and compiling it.

Only then do the weights have their final layout, while no graph holds a call yet. vLLM has no
callback at that point, so the worker's `load_model` is wrapped.
"""

from functools import wraps
from pathlib import Path
from typing import Any

from tiletune.integrations.vllm.log import explain, log_inactive


def run_after_loading(bundle: Path | None, recording: Path | None) -> None:
    """Affects the workers that this process makes from now on. It does not touch CUDA."""
    try:
        from vllm.v1.worker.worker_base import WorkerBase

        initialize, _ = WorkerBase.__init__, WorkerBase.load_model
    except (ImportError, AttributeError) as error:
        log_inactive(explain(error))
        return

    @wraps(initialize)
    def initialize_and_wrap(worker: Any, *arguments: Any, **options: Any) -> None:
        initialize(worker, *arguments, **options)

        def load_model(*arguments: Any, **options: Any) -> None:
            type(worker).load_model(worker, *arguments, **options)
            _start(worker, bundle, recording)

        worker.load_model = load_model

    WorkerBase.__init__ = initialize_and_wrap


def _start(worker: Any, bundle: Path | None, recording: Path | None) -> None:
    try:
        from tiletune.integrations.vllm.engine import Engine
        from tiletune.integrations.vllm.startup import start

        engine = Engine(worker)
    except Exception as error:
        log_inactive(explain(error))
    else:
        worker.tiletune_routers = start(engine, bundle, recording)
