"""The shapes that an engine must be built for."""

from collections.abc import Iterable
from typing import NamedTuple

from int8doctor.graph.network import Network, Tensors


class ShapeSpan(NamedTuple):
    """One input's part of an optimization profile."""

    smallest: tuple[int, ...]
    usual: tuple[int, ...]
    largest: tuple[int, ...]


def shape_spans(network: Network, feeds: Iterable[Tensors]) -> dict[str, ShapeSpan]:
    """For the inputs that are dynamic in the file, even where --shape has since fixed them."""
    dynamic = [
        value.name
        for value in network.shell.graph.input
        if not value.type.tensor_type.HasField("shape")
        or any(axis.dim_value <= 0 for axis in value.type.tensor_type.shape.dim)
    ]
    spans: dict[str, ShapeSpan] = {}
    # A dynamic first axis is always fed one sample, so only other axes call for reading every batch.
    sizes_vary = any(spec.shape is None or None in (spec.shape[1:] or spec.shape) for spec in network.inputs)
    for feed in feeds:
        for name in dynamic:
            shape = feed[name].shape
            smallest, usual, largest = spans.get(name, (shape, shape, shape))
            spans[name] = ShapeSpan(tuple(map(min, smallest, shape)), usual, tuple(map(max, largest, shape)))
        if not sizes_vary:
            break
    return spans
