"""The usual image preprocessings, and which of them an input range points to."""

from int8doctor.records.samples import Preprocessing

PRESETS = {
    "unit": Preprocessing("0..1 pixels", (0, 0, 0), (255, 255, 255)),
    "signed": Preprocessing("-1..1 pixels", (127.5, 127.5, 127.5), (127.5, 127.5, 127.5)),
    "imagenet": Preprocessing("ImageNet mean and std", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "caffe": Preprocessing("mean-subtracted 0..255 pixels", (103.939, 116.779, 123.68), (1, 1, 1), bgr=True),
    "raw": Preprocessing("raw 0..255 pixels", (0, 0, 0), (1, 1, 1)),
}

_RECOGNISED = (
    Preprocessing("0..1 or -1..1 pixels", (0, 0, 0), (255, 255, 255)),
    PRESETS["imagenet"],
    Preprocessing("a mean and std like CIFAR-10's", (125.3, 122.96, 113.86), (51.59, 50.85, 51.26)),
    Preprocessing("pixels centred on 128", (128, 128, 128), (1, 1, 1)),
    PRESETS["caffe"],
    PRESETS["raw"],
)
_TOLERANCE = 0.1


def implied_by(input_range: float) -> Preprocessing | None:
    """The usual preprocessing whose largest value is within a tenth of this range."""
    nearest = min(_RECOGNISED, key=lambda candidate: abs(input_range / candidate.peak - 1))
    return nearest if abs(input_range / nearest.peak - 1) <= _TOLERANCE else None
