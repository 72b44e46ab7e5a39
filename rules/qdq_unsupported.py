from collections.abc import Iterator

from int8doctor import Evidence, Finding, Rule
from int8doctor.rulekit import QdqProblem, Target, counted, listed

_DESCRIPTIONS = {
    "operator": "dynamic or integer operators",
    "zero-point": "non-zero zero points",
    "uint8": "UINT8 quantization",
    "scale": "scales that are not positive",
    "int32-bias": "an INT32 bias behind DequantizeLinear",
    "axis": "a wrong or absent axis on per-channel weights",
    "activation-axis": "per-channel activations",
}


def check(evidence: Evidence) -> Iterator[Finding]:
    assert evidence.model
    target = evidence.target or Target()
    problems = [problem for problem in evidence.model.qdq_problems if not _accepted(problem, target)]
    if not problems:
        return
    operators = next((problem.detail for problem in problems if problem.kind == "operator"), None)
    found = ", ".join(_DESCRIPTIONS[problem.kind] for problem in problems)
    # The INT32 bias is known to fail only up to TensorRT 8.
    doubtful = {problem.kind for problem in problems} == {"int32-bias"} and (target.trt_version or (8,)) >= (9,)
    yield RULE.finding(
        f"TensorRT {'may reject' if doubtful else 'rejects'} this quantization: {found}"
        + (f" ({operators})" if operators else ""),
        "start again from the float model: `int8doctor fix` writes Q/DQ that TensorRT reads"
        if operators
        else "quantize symmetrically to INT8 and leave the bias in float; `int8doctor fix` rewrites the model so",
        severity="warning" if doubtful else "error",
        nodes=dict.fromkeys(node for problem in problems for node in problem.nodes),
        notes=[f"{_DESCRIPTIONS[p.kind]}: {counted(len(p.nodes), 'node')}, {listed(p.nodes, 1)}" for p in problems],
    )


def _accepted(problem: QdqProblem, target: Target) -> bool:
    return problem.kind in ("zero-point", "uint8") and target.dla and (target.trt_version or (0,)) >= (10, 11)


RULE = Rule(
    name="qdq-unsupported",
    severity="error",
    summary="The model is quantized in a way that TensorRT rejects.",
    needs=("model",),
    check=check,
    rank=35,
    detects="Non-zero zero points, UINT8, scales that are not positive, an INT32 bias, a wrong or absent axis, "
    "per-channel activations, and dynamic, integer or QLinear operators.",
    why="TensorRT reads only symmetric INT8 Q/DQ with constant scales. onnxruntime's quantizer writes other forms "
    "by default.",
    remedy="Run `int8doctor fix` on the Q/DQ model, or on the float model if it holds integer operators.",
)
