"""From a detector's outputs to its detections. Each head is one file with a `recognise`, and a line in `HEADS`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from int8doctor.errors import InputError
from int8doctor.metrics.decoders import detr, end_to_end, in_graph, ssd, yolov5, yolov8, yolox
from int8doctor.metrics.decoders.decoder import Head, Observed

HEADS: dict[str, Callable[[Observed, bool], Head | None]] = {
    "nms": in_graph.recognise,
    "end-to-end": end_to_end.recognise,
    "yolox": yolox.recognise,
    "yolov5": yolov5.recognise,
    "yolov7": partial(yolov5.recognise, family="yolov7"),
    "detr": detr.recognise,
    "ssd": ssd.recognise,
    "yolov8": yolov8.recognise,
}
"""The most particular first. The second argument says that the user named this head."""


def recognised_heads(observed: Observed) -> list[Head]:
    """Without an image to put boxes on, only an NMS node or the user's word makes a table a detector's."""
    tried = list(HEADS.values()) if observed.input_size or observed.forced else [in_graph.recognise]
    heads: list[Head] = []
    while head := next(filter(None, (recognise(observed, False) for recognise in tried)), None):
        heads.append(head)
        observed = observed.without(head.outputs)
    return heads


def named_head(name: str, observed: Observed) -> Head:
    if name not in HEADS:
        raise InputError(f"there is no decoder `{name}`; give one of {', '.join(HEADS)}, or FILE.py:FUNCTION")
    head = HEADS[name](replace(observed, forced=True), True)
    if head is None or head.to_corners is None:
        shapes = ", ".join(f"`{output}` {list(values.shape)}" for output, values in observed.samples[0].items())
        cause = "their boxes are offsets from priors that are not in the model" if head else "none has its layout"
        raise InputError(f"--decoder {name} cannot read {shapes}: {cause}; give your own as --decoder FILE.py:FUNCTION")
    return head
