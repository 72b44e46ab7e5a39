"""How a repair differs from what the user gave."""

import math

import numpy as np

from int8doctor.graph.network import Node
from int8doctor.quant.loaded import LoadedModel
from int8doctor.quant.plan import FLOAT
from int8doctor.records.repair import RangeChange
from int8doctor.repair.range_sets import GIVEN
from int8doctor.repair.trial import Attempt, as_table
from int8doctor.wording import counted, percent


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


def what_was_done(model: LoadedModel, attempt: Attempt) -> str:
    """'with 2 ranges changed and 1 layer in float, and 99% of the work in INT8'."""
    plan, done = attempt.candidate.plan, []
    if ranges := changed_ranges(model, attempt):
        done.append(f"{counted(len(ranges), 'range')} {'changed' if model.table else 'set'}")
    if model.quantized:
        old = {attempt.candidate.tensor(name) for name in model.plan.by_tensor}
        moves = (old - plan.by_tensor.keys(), "removed"), (plan.by_tensor.keys() - old, "added")
        done += [f"{counted(len(names), 'quantizer')} {verb}" for names, verb in moves if names]
        if not attempt.rewrites and (rounded := _rounded_anew(model, attempt)):
            done.append(f"the weights of {counted(rounded, 'layer')} rounded anew")
    if attempt.rewrites:
        done.append("weights changed")
    if layers := attempt.float_layers:
        done.append(f"{counted(len(layers), 'layer')} in float")
    steps = " and ".join(filter(None, [", ".join(done[:-1]), *done[-1:]])) or "no change"
    shares = [(percent(share), name.upper()) for name, share in attempt.formats.items() if name != FLOAT]
    (first, *others) = shares or [(percent(0), "low precision")]
    return f"with {steps}, and {first[0]} of the work in {first[1]}" + "".join(f", {s} in {n}" for s, n in others)


def _rounded_anew(model: LoadedModel, attempt: Attempt) -> int:
    """How many layers have other weights than they had, because of other scales or another format."""
    network, old, new = model.layout.network, model.plan, attempt.candidate.plan

    def differs(node: Node) -> bool:
        if node.id not in old.weights:
            return True
        return new.weights[node.id] is not old.weights[node.id] and not np.allclose(
            old.rounded_weights(network, node), new.rounded_weights(network, node), atol=0
        )

    return sum(differs(network.producer[node]) for node in new.weights)
