from collections.abc import Iterator

from int8doctor import Evidence, Finding, Rule


def check(evidence: Evidence) -> Iterator[Finding]:
    assert evidence.model
    if evidence.model.transformer and not evidence.model.quantized:
        yield RULE.finding(
            "this is a transformer, and implicit calibration does not give INT8 for its layers",
            "build from a Q/DQ model, which `int8doctor convert` writes from this cache",
            notes=[
                "the simulation shows what those Q/DQ nodes would do; an engine built from the cache stays in float"
            ],
        )


RULE = Rule(
    name="implicit-transformer",
    severity="warning",
    summary="A calibration cache does not make a transformer run in INT8.",
    needs=("model", "scales"),
    check=check,
    rank=40,
    detects="A scale file for a float model that has attention and does most of its work in matrix multiplies.",
    why="TensorRT compiles those regions to FP16 or FP32 whatever the cache holds. Wrong answers from such an "
    "engine more likely come from FP16 overflow in LayerNorm.",
    remedy="Use explicit quantization: `int8doctor convert` or `int8doctor fix`.",
)
