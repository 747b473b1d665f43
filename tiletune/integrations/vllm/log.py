"""The plug-in's logger, and its message for a failure."""

import logging
from importlib.metadata import version

from tiletune.errors import TiletuneError

CHECKED_RELEASES = ("0.26.0", "0.36.0")

logger = logging.getLogger("vllm.tiletune")  # a child of vLLM's, so it has the same handlers


def explain(error: Exception) -> str:
    """The cause and the remedy, on one line. The traceback goes to vLLM's debug log."""
    logger.debug("tiletune: the plug-in failed here", exc_info=error)
    if isinstance(error, TiletuneError):
        return str(error)
    cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
    if isinstance(error, ImportError | AttributeError | TypeError):
        return (
            f"vLLM {version('vllm')} lacks an interface that the plug-in needs ({cause}); use "
            f"vLLM {' or '.join(CHECKED_RELEASES)}, or a newer tiletune"
        )
    return f"the plug-in could not start ({cause}); VLLM_LOGGING_LEVEL=DEBUG shows where"


def log_inactive(reason: str) -> None:
    """Says that the engine runs as it would without the plug-in."""
    logger.error("tiletune: %s. Every layer stays with vLLM's own kernels.", reason)
