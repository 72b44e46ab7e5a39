"""How a repair differs from what the user gave."""

import math

from int8doctor.quant.loaded import LoadedModel
from int8doctor.records.repair import RangeChange
from int8doctor.repair.range_sets import GIVEN
from int8doctor.repair.trial import Attempt, as_table


def repaired_scales(model: LoadedModel, attempt: Attempt) -> dict[str, float]:
    """Entries that we know nothing of stay, unless the whole file was another model's."""
    table = None if model.quantized or model.scales_are_foreign else model.table
    return {**(table.scales if table else {}), **as_table(attempt.ranges).scales}


def changed_ranges(model: LoadedModel, attempt: Attempt) -> tuple[RangeChange, ...]:
    """Rounded tensors first, then by how far each range moved."""
    changes, rounded = [], attempt.candidate.plan.by_tensor
    for name, choice in attempt.ranges.items():
        old = model.table.range(name) if model.table else None
        if choice.method != GIVEN and (name in rounded or not model.quantized):
            changes.append(
                RangeChange(name, old if old is not None and math.isfinite(old) else None, choice.range, choice.method)
            )

    def importance(change: RangeChange) -> tuple[bool, float]:
        moved = abs(math.log(change.after / change.before)) if change.before and change.before > 0 else math.inf
        return change.tensor in rounded, moved

    return tuple(sorted(changes, key=importance, reverse=True))
