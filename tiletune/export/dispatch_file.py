"""A bundle's `dispatch.txt`, which codegen/templates/bundle/contents.h reads."""

import itertools
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence

from tiletune.export.routes import Route, RoutedProblem
from tiletune.formats.abi import flags
from tiletune.formats.run_folder import version_for
from tiletune.space.config import MOST_LAUNCH_AXES
from tiletune.space.problem import MAX_EXTENT
from tiletune.space.tensors import Tensor
from tiletune.space.weight_formats import PACKED_LAYOUT

Builds = Mapping[str, Mapping[int, tuple[str, str | None]]]  # kernel, capability: library, image


def dispatch_text(
    device: str, files: Mapping[str, bytes], builds: Builds, products: Sequence[RoutedProblem]
) -> bytes:
    records: list[Sequence[object]] = [("device", *device.split())]
    if any(product.problem.weight_format for product in products):
        records.append(("packed", PACKED_LAYOUT))
    records += [("file", name, zlib.adler32(content)) for name, content in files.items()]
    for kernel, by_capability in builds.items():
        records.append(("kernel", kernel))
        for capability, (library, image) in by_capability.items():
            records.append(("build", capability, library, image or "-"))
    places = {kernel: place for place, kernel in enumerate(builds)}
    for product in products:
        records += _product_records(product, places)
    body = "".join("\n" + " ".join(map(str, record)) for record in records).encode() + b"\n"
    return _with_heading(version_for(product.problem for product in products), body)


def join_dispatch_texts(texts: Sequence[bytes], version: int) -> bytes:
    """One file with a section for each GPU model, from the file that each would have alone."""
    return _with_heading(version, b"\n" + b"".join(text.partition(b"\n")[2] for text in texts))


def _with_heading(version: int, body: bytes) -> bytes:
    return f"tiletune {version} {zlib.adler32(body)}".encode() + body


def _product_records(
    product: RoutedProblem, places: Mapping[str, int]
) -> Iterator[Sequence[object]]:
    one = product.problem.row_major
    count, tensors = one.groups or one.batch, one.tensors
    described = (one.kind, one.dtype, one.layout, flags(one), *product.extents, count)
    element_sizes = (tensors[name].element.size for name in "ad")
    # The tensors come last on the line, where a library of 0.1.0 does not look.
    listed = (word for name, tensor in tensors.items() for word in _tensor_words(name, tensor))
    yield "product", *described, *element_sizes, *itertools.chain(*one.sizes), *listed
    for route in product.routes:
        span = (1, MAX_EXTENT) if one.sizes else (route.first, route.last)
        options = (*route.config.launch_options, *[0] * MOST_LAUNCH_AXES)[:MOST_LAUNCH_AXES]
        kernel = places[route.config.kernel_name]
        launch = kernel, _faster_vendor(route), *map(int, options)
        yield "plan", *span, route.multiple, *launch, *route.columns


def _tensor_words(name: str, tensor: Tensor) -> Sequence[object]:
    """Block scales have strides of the caller's choice, so no side is contiguous."""
    strided = name.startswith("scale_") and tensor.is_matrix
    side = None if strided else tensor.contiguous.side
    return name, tensor.element.size, side or 1, int(tensor.copies > 1)


def _faster_vendor(route: Route) -> str:
    """Every baseline was timed from a graph; but those of groups were told sizes on the host.

    That of 4-bit weights multiplied widened ones, which a caller does not have.
    """
    if route.timing is None or route.timing.problem.kind in ("grouped", "moe"):
        return "-"
    if route.timing.problem.weight_format:
        return "-"
    row = route.timing.row
    named = re.fullmatch(r"[A-Za-z0-9_]+", str(row["baseline"]))
    return named[0] if named and row["baseline_faster"] else "-"
