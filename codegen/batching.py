"""Groups kernels into source files. Each file is one run of the compiler."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from tiletune.space.config import Config
from tiletune.space.families import find_family


def file_memory_bytes(configs: Sequence[Config]) -> int:
    """Estimate the compiler's peak memory for a file of these kernels, all of one family.

    The first kernel takes a third of what the worst full file does. Each further one adds its share
    of the rest if it instantiates new templates, and an eighth of that if it can reuse another's.
    """
    family = find_family(configs[0].family)
    unlike = len({(*c.values("given").values(), family.similarity_key(c)) for c in configs})
    further = unlike - 1 + (len(configs) - unlike) / 8
    share = (1 + 2 * further / max(1, family.kernels_per_file - 1)) / 3
    return round(family.build_memory_bytes * share)


def plan_files(configs: Sequence[Config], jobs: int, memory_bytes: int) -> list[list[Config]]:
    """Divide kernels among as few files as keep `jobs` compilers busy to the end.

    Each file pays for its headers and for every template that it instantiates, so similar kernels
    go together. The file with the earliest kernel comes first.
    """
    groups: dict[tuple[str, str], list[Config]] = defaultdict(list)
    for config in configs:
        groups[config.family, config.problem].append(config)
    if not groups:
        return []
    counts = {
        key: math.ceil(len(group) / _most_kernels(group, memory_bytes))
        for key, group in groups.items()
    }
    for _ in range(-sum(counts.values()) % jobs):  # split the fullest for the idle cores
        counts[max(counts, key=lambda key: len(groups[key]) / counts[key])] += 1
    files = []
    for key, group in groups.items():
        group.sort(key=find_family(key[0]).batching_key)
        bounds = {len(group) * index // counts[key] for index in range(counts[key] + 1)}
        files += [group[start:end] for start, end in itertools.pairwise(sorted(bounds))]
    place = {config.kernel_name: index for index, config in enumerate(configs)}
    return sorted(files, key=lambda file: min(place[config.kernel_name] for config in file))


def _most_kernels(group: Sequence[Config], memory_bytes: int) -> int:
    sizes = range(1, find_family(group[0].family).kernels_per_file + 1)
    return max((n for n in sizes if file_memory_bytes(group[:n]) <= memory_bytes), default=1)
