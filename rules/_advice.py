"""Advice that depends on where the scales live."""

from int8doctor import Evidence


def calibrate_again(evidence: Evidence) -> str:
    """TensorRT reuses a cache that it finds. A Q/DQ model has none."""
    return "delete the cache and calibrate again" if evidence.has_cache else "calibrate and export the model again"
