import cpu_platform  # noqa: F401 - it must come before any other import of vLLM
