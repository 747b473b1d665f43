"""Times the plug-in's part of an engine's start."""

import time

from tiletune.integrations.vllm.hook import _start


def timed_start(*arguments) -> dict[str, float]:
    """Starts the plug-in, and returns its seconds, with the part that it only brings forward.

    vLLM loads or compiles a kernel when it is first called. Its own warm-up calls each layer at the
    sizes of its graphs and at the largest step, so it no longer pays for those that came here.
    """
    started, first_calls_s = time.monotonic(), {}
    from tiletune.integrations.vllm.engine import Engine

    def watch(site, sizes: set[int]) -> None:
        def timed(operands):
            began, m = time.monotonic(), len(operands[0])
            result = stock(operands)
            if m in sizes:
                first_calls_s.setdefault((site.key, m), time.monotonic() - began)
            return result

        stock, site.stock = site.stock, timed

    def find_and_watch(engine):
        sites, left = find_sites(engine)
        warmed = {m for m in engine.sizes if m <= engine.graph_tokens} | {engine.sizes[-1]}
        for site in sites:
            watch(site, set() if site.is_head else warmed)
        return sites, left

    find_sites, Engine.find_sites = Engine.find_sites, find_and_watch
    _start(*arguments)
    return {"plugin_s": time.monotonic() - started, "first_calls_s": sum(first_calls_s.values())}
