"""What a worker does once its model is loaded: find, check, time, agree, and redirect."""

from __future__ import annotations

import hashlib
import time
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from tiletune import __version__
from tiletune.errors import TiletuneError
from tiletune.integrations.vllm.comparison import Comparison
from tiletune.integrations.vllm.log import explain, log_inactive, logger
from tiletune.integrations.vllm.recorder import Recorder
from tiletune.integrations.vllm.repacked_router import RepackedRouter
from tiletune.integrations.vllm.repacked_site import RepackedSite
from tiletune.integrations.vllm.router import Router
from tiletune.integrations.vllm.site import Site, Unsupported
from tiletune.integrations.vllm.step_choice import Steps, slowdown_limit_percent
from tiletune.integrations.vllm.summary import describe_left, describe_routes
from tiletune.integrations.vllm.timing import Timing
from tiletune.integrations.vllm.timing_cache import TimingCache
from tiletune.serving.bundle import MANIFEST_FILE, check_bundle, is_bundle
from tiletune.serving.dispatcher import Dispatcher

if TYPE_CHECKING:
    from tiletune.integrations.vllm.engine import Engine


@dataclass
class Findings:
    """What one rank tells the others.

    Attributes:
        bundle_digest: Identifies the bundle's files; empty without a bundle.
        timings: For each key, by m.
        left: The reason for each layer that stays with vLLM.
        declined: The same for the 4-bit layers that are still recorded.
    """

    failure: str | None = None
    bundle_digest: str = ""
    timings: dict[str, dict[int, Timing]] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    declined: dict[str, str] = field(default_factory=dict)


def start(engine: Engine, bundle: Path | None, recording: Path | None) -> list[Router]:
    """Returns the routers of all the layers that the plug-in understands.

    If any rank fails, one message says why, and no rank's model is changed.
    """
    started, findings = time.monotonic(), Findings()
    try:
        with torch.no_grad():
            recorder, routers = _examine(engine, bundle, recording, findings)
    except Exception as error:
        findings.failure = explain(error)
    agreed = _agree(engine.gather(findings))
    if agreed.failure:
        if engine.is_first_rank:
            log_inactive(agreed.failure)
        return []

    for router in routers:
        router.sites = [site for site in router.sites if site.name not in agreed.left]
        router.timings = agreed.timings.get(router.key, {})
    routers = [router for router in routers if router.sites]
    if bundle:
        _repack(engine, routers, agreed.declined)
        engine.release_memory()
    taken = [router for router in routers if any(map(router.route, router.sizes))]
    # A layer that gains at no size is not touched, and so costs nothing.
    redirected = [(site, each) for each in (routers if recorder else taken) for site in each.sites]
    for site, router in redirected:
        site.install(router)
    if traced := [_in_graph(site) for site, _ in redirected if site.is_traced]:
        engine.separate_compile_cache(_digest(repr((__version__, traced)).encode()))
    if recorder:
        recorder.start()
        engine.before_shutdown(recorder.stop)

    if engine.is_first_rank:
        total = sum(len(router.sites) for router in routers) + len(agreed.left)
        lines = []
        if recorder:
            lines += [f"recording {len(redirected)} of {total} layers into {recording}"]
        if bundle:
            count, seconds = sum(len(router.sites) for router in taken), time.monotonic() - started
            lines += [f"{bundle} takes {count} of {total} layers, chosen in {seconds:.1f} s"]
            lines += map(describe_routes, routers)
        for line in (*lines, *describe_left(agreed.left)):
            logger.info("tiletune: %s", line)
    return routers


def _examine(
    engine: Engine, bundle: Path | None, recording: Path | None, findings: Findings
) -> tuple[Recorder | None, list[Router]]:
    """Fills in this rank's findings, and leaves the model as it was."""
    engine.require_supported()
    dispatcher = None
    if bundle:
        dispatcher, findings.bundle_digest = open_bundle(bundle)
    recorder = Recorder(recording) if recording else None
    groups = defaultdict(list)
    sites, findings.left = engine.find_sites()
    for site in sites:
        groups[site.key].append(site)
    routers = [
        (RepackedRouter if isinstance(group[0], RepackedSite) else Router)(
            group, engine.head_sizes if group[0].is_head else engine.sizes, engine.device
        )
        for group in groups.values()
    ]
    if recorder:
        recorder.watch(routers)

    environment = f"{__version__} {findings.bundle_digest} {engine.environment}"
    cache = TimingCache(engine.cache_folder, environment)
    comparison = Comparison(engine.device, engine.step_context)
    for router in routers:
        router.dispatcher = dispatcher
        # In a graph the first layer runs the others' calls, so they stand or fall together.
        try:
            comparison.check(router)
            findings.timings[router.key] = comparison.timings(router, cache)
        except Unsupported as reason:
            findings.left |= {site.name: str(reason) for site in router.sites}
        engine.release_memory()  # or a library's lasting workspace may pin a large, cached block
    if bundle:
        findings.declined = _decline(engine, routers, findings)
    return recorder, routers


def _decline(engine: Engine, routers: list[Router], findings: Findings) -> dict[str, str]:
    """The reason for each 4-bit layer that this rank would not take."""
    reasons, timings = {}, {}
    for router in routers:
        if not isinstance(router, RepackedRouter) or router.key not in findings.timings:
            continue
        if router.untuned_sizes:
            reasons[router.key] = (
                f"a 4-bit layer needs a kernel for every size, and the bundle has none for "
                f"m = {router.untuned_sizes[-1]}"
            )
        elif engine.is_first_rank:
            timings[router.key] = {m: findings.timings[router.key][m] for m in router.sizes}
    counts = {router.key: len(router.sites) for router in routers}
    reasons |= Steps(timings, counts, engine.graph_tokens).decline(slowdown_limit_percent())
    return {
        site.name: reasons[router.key]
        for router in routers
        if router.key in reasons
        for site in router.sites
    }


def _repack(engine: Engine, routers: list[Router], declined: dict[str, str]) -> None:
    """Takes the 4-bit layers that no rank declined."""
    for router in (router for router in routers if isinstance(router, RepackedRouter)):
        reasons = (declined[site.name] for site in router.sites if site.name in declined)
        router.declined = next(reasons, None)
        if router.declined is None:
            router.take()
            engine.refuse_weight_transfers()


def _in_graph(site: Site) -> tuple[str, str, bool]:
    """What a compiled graph holds of a layer. A repacked one gives it other tensors."""
    return site.name, site.key, isinstance(site, RepackedSite) and site.is_repacked


def open_bundle(folder: Path) -> tuple[Dispatcher, str]:
    """A checked bundle, and the hash of its manifest, which covers all its files."""
    if not is_bundle(folder):
        fault = "holds no bundle" if folder.exists() else "does not exist"
        raise TiletuneError(
            f"TILETUNE_BUNDLE is {folder}, which {fault}; run `tune export DIR --format bundle`, "
            f"and set it to DIR/bundle"
        )
    check_bundle(folder)
    with warnings.catch_warnings(record=True, action="always") as notes:
        dispatcher = Dispatcher(folder)
    for note in dict.fromkeys(str(note.message) for note in notes):
        logger.warning("tiletune: %s.", note)
    return dispatcher, _digest((folder / MANIFEST_FILE).read_bytes())


def _agree(ranks: list[Findings]) -> Findings:
    """Every rank must choose alike: if their routers round differently, so may their experts."""
    failure = next((rank.failure for rank in ranks if rank.failure), None)
    if not failure and len({rank.bundle_digest for rank in ranks}) > 1:
        failure = "the ranks have different bundles; copy the same one to every host"
    agreed = Findings(failure)
    for rank in reversed(ranks):  # the first rank that has a layer decides
        agreed.timings |= rank.timings
        agreed.left |= rank.left
        agreed.declined |= rank.declined
    return agreed


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
