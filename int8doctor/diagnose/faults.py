"""Telling a faulty range from the ordinary noise of INT8."""

import math

from int8doctor.diagnose.probes import Errors
from int8doctor.quant.plan import Quantizer
from int8doctor.records.comparison import Cause, SampleSet
from int8doctor.records.scales import usable
from int8doctor.wording import number, percent

# A calibration set may hold larger values than the samples do: the fewer or less real they are, the more so.
_WIDE = 4.0
_WIDE_ON_FEW_SAMPLES = 8.0
_WIDE_ON_SYNTHETIC = 12.0
_FEW_SAMPLES = 32

# Pairs of range over peak, and clipped share. Calibrators clip rare values on purpose, and entropy
# stops at a sixteenth of the peak; a faulty range clips common values, or goes further than that.
_NARROW = ((1 / 2, 0.15), (1 / 8, 0.08), (1 / 20, 0.005))
_NARROW_ON_SYNTHETIC = ((1 / 5, 0.25),)


def range_fault(quantizer: Quantizer, peak: float, errors: Errors, samples: SampleSet) -> Cause | None:
    if not usable(quantizer.scale):
        return "invalid-scale"
    if not usable(peak):
        return None
    ratio = quantizer.range / peak
    is_synthetic = samples.kind == "synthetic"
    wide = _WIDE_ON_SYNTHETIC if is_synthetic else _WIDE if samples.count >= _FEW_SAMPLES else _WIDE_ON_FEW_SAMPLES
    narrow = _NARROW_ON_SYNTHETIC if is_synthetic else _NARROW
    if ratio >= wide:
        return "range-too-wide"
    if any(ratio <= limit and errors.clipped_share >= share for limit, share in narrow):
        return "range-clips"
    return None


def describe_range(cause: Cause, quantizer: Quantizer, peak: float, errors: Errors) -> str:
    if cause == "invalid-scale":
        return f"the scale is {number(quantizer.scale)}, so every value is lost"
    sizes = f"range {number(quantizer.range)}, values reach {number(peak)}"
    if cause in ("range-clips", "clipping"):
        return f"{sizes}, so {percent(errors.clipped_share)} of the non-zero values are clipped"
    if cause == "range-too-wide":
        return f"{sizes}, so values span {round(peak / quantizer.scale)} of the {quantizer.steps} steps"
    typical = math.sqrt(errors.signal / max(errors.nonzero, 1)) / quantizer.scale
    return f"{sizes}, but a typical value spans only {number(typical)} of the {quantizer.steps} steps"
