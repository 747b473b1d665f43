"""Builds the winners for the deployment target, which may be older than the GPU that timed them."""

from collections.abc import Callable, Sequence

from tiletune.codegen.artifact import Artifact
from tiletune.errors import TiletuneError
from tiletune.runner.evaluator import BuildService
from tiletune.space.families import config_from_key
from tiletune.space.target import Target
from tiletune.studies.storage.study import Study


def build_for_target(
    studies: Sequence[Study],
    target: Target,
    builder: BuildService,
    other_builder: Callable[[], BuildService],
    note: Callable[[str], None],
) -> None:
    """Store the hash of each winner's build. `other_builder` serves if nvcc lacks the target."""
    if target.capability not in builder.toolchain.nvcc.capabilities:
        try:
            builder = other_builder()
        except TiletuneError as error:
            note(f"The winners were not built for {target.arch}: {error}")
            return
    winners = [(study, study.history.winner) for study in studies]
    configs = {study: config_from_key(won.kernel.config) for study, won in winners if won}
    futures = builder.submit(configs.values(), target.capability)
    for study, future in zip(configs, futures, strict=True):
        built = future.result()
        if isinstance(built, Artifact):
            study.add_target_hash(built.name, built.hash)
        else:
            note(f"{built.name} does not build for {target.arch}: {built.message}")
