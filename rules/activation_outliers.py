from collections.abc import Iterator

from int8doctor import Evidence, Finding, NotChecked, Rule
from int8doctor.rulekit import TensorRange, listed, number, percent


def check(evidence: Evidence) -> Iterator[Finding]:
    comparison, model = evidence.comparison, evidence.model
    assert comparison and model
    if comparison.samples.kind == "synthetic":
        raise NotChecked("that takes real samples; give --data")
    inputs = {spec.name for spec in model.inputs}
    read = {layer.name: layer.inputs[0] for layer in comparison.layers if layer.inputs}
    found = {}
    for suspect in comparison.suspects:
        # A layer's weights are rounded to suit their largest, and outliers multiply the error of the smallest.
        entry = comparison.range_of(suspect.tensor or read.get(suspect.layer))
        # A float format gives small values the same precision as large ones.
        if entry is None or entry.fault or entry.format != "int8":
            continue
        if text := _describe(entry, entry.tensor in inputs):
            found[entry.tensor] = suspect, text
    if not found:
        return
    first = next(iter(found))
    if first in inputs:
        cure = "scale each feature to a like size before the network, or keep the layer that reads it in float"
    else:
        cure = (
            "`int8doctor fix --change-weights` evens out channels; or keep the layers that read these tensors in float"
        )
    if nodes := [node for name in found for node in model.quantizer_nodes.get(name, ())]:
        cure += f", by removing the Q/DQ nodes {listed(nodes, 6)}"
    share = sum(suspect.impact_share for suspect, _ in found.values())
    yield RULE.finding(
        found[first][1],
        cure,
        tensors=found,
        nodes=nodes or model.nodes_of(list(found)),
        notes=[
            f"such outliers make {percent(min(share, 1))} of the output's noise (simulated)",
            *(text for _, text in list(found.values())[1:3]),
        ],
    )


def _describe(entry: TensorRange, is_input: bool) -> str | None:
    outliers, ratio = entry.outliers, RULE.thresholds["ratio"]
    if outliers is None:
        return None
    peak = number(outliers.peak)
    if is_input and outliers.peak >= RULE.thresholds["ratio_in_input"] * outliers.lower_quartile:
        return (
            f"the input `{entry.tensor}` mixes very different sizes under one scale: {outliers.large_channels} of its "
            f"{outliers.channels} features are near {peak}, and a quarter stay under {number(outliers.lower_quartile)}"
        )
    token = "" if outliers.token is None else f" of token {outliers.token}"
    if outliers.peak >= ratio * outliers.median:
        return (
            f"outliers set the scale of `{entry.tensor}`: channel {outliers.channel}{token} reaches {peak}, against "
            f"{number(outliers.median)} for the median channel"
        )
    if outliers.median_token and outliers.peak >= ratio * outliers.median_token:
        return (
            f"outliers set the scale of `{entry.tensor}`: token {outliers.token} reaches {peak}, against "
            f"{number(outliers.median_token)} for the median token"
        )
    return None


RULE = Rule(
    name="activation-outliers",
    severity="warning",
    summary="A few channels, tokens or features set a tensor's scale.",
    needs=("comparison", "model"),
    check=check,
    rank=42,
    thresholds={"ratio": 8, "ratio_in_input": 32},
    detects="A suspect tensor whose largest channel or token is 8 times the median one, which costs the others 3 of "
    "their 8 bits; and an input of which a quarter of the features are 32 times smaller than the largest.",
    why="A tensor has one scale. A range that keeps the outliers leaves few steps for the rest, and one that clips "
    "them loses values that the network relies on. No calibration method can serve both.",
    remedy="Rescale the channels with `int8doctor fix --change-weights`, use FP8 where the target has it, or keep the "
    "layers that read the tensor in float.",
)
