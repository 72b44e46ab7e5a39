from collections.abc import Iterator

from int8doctor import Evidence, Finding, Rule
from int8doctor.rulekit import FP16_MAX, counted, is_absurd, listed, number

from ._bad_entries import is_mask

_HELP = "keep these layers in FP32, not FP16, wherever they leave INT8; `int8doctor fix` does"


def check(evidence: Evidence) -> Iterator[Finding]:
    model, seen = evidence.model, evidence.observations
    weights = {g.name: g.weights.peak for g in model.groups if g.weights and g.weights.peak > FP16_MAX} if model else {}
    if weights:
        yield RULE.finding(
            f"the weights of {listed(weights)} reach {number(max(weights.values()))}, beyond FP16's {FP16_MAX:.0f}",
            _HELP,
            nodes=weights,
        )
    elif event := evidence.log.event("fp16-overflow") if evidence.log else None:
        named = f": {listed(event.subjects)}" if event.subjects else ""
        yield RULE.finding(
            f"the build found weights beyond FP16's {FP16_MAX:.0f}{named}",
            _HELP,
            nodes=event.subjects,
            notes=[f"see line {event.line} of the build log"],
        )
    # The sums of integer operators are large by design.
    if model is None or any(problem.kind == "operator" for problem in model.qdq_problems):
        return
    sizes = seen.peaks if seen else {}
    if seen is None and evidence.scales:
        sizes = {name: size for name, size in evidence.scales.ranges().items() if not is_absurd(size)}
        sizes = {name: size for name, size in sizes.items() if size < float("inf")}
    large = {
        name: size
        for name, size in sizes.items()
        if size > FP16_MAX
        and name in model.tensors
        and model.tensors[name].kind == "activation"
        and not is_mask(evidence, name)
    }
    if large:
        yield RULE.finding(
            f"{counted(len(large), 'activation')} would overflow FP16: {listed(large)} reaching "
            f"{number(max(large.values()))}, beyond {FP16_MAX:.0f}",
            _HELP,
            tensors=large,
            nodes=model.nodes_of(list(large)),
            notes=[f"in FP32, on {seen.sample_kind} samples" if seen else "going by the calibrated ranges"],
        )


RULE = Rule(
    name="fp16-overflow",
    severity="warning",
    summary="Weights or activations are too large for FP16.",
    needs=("model|log",),
    check=check,
    rank=55,
    detects="Weights, with BatchNorm folded in, and activations beyond 65504, and the build log's warnings of "
    "them. Attention masks are left alone.",
    why="With FP16 enabled, any layer that is not in INT8 may run in FP16, where such values become infinite.",
    remedy="Pin the named layers to FP32.",
)
