from collections.abc import Iterator

from int8doctor import Evidence, Finding, Rule


def check(evidence: Evidence) -> Iterator[Finding]:
    comparison = evidence.comparison
    judged = [score for score in comparison.outputs if score.status != "not-judged"] if comparison else []
    is_real = comparison is not None and comparison.samples.kind == "user"
    unchecked = [
        "--min-score" + ("" if output == "*" else f" for `{output}`")
        for output in evidence.min_scores
        if not any(output in ("*", score.name) for score in judged)
    ]
    if evidence.max_accuracy_drop is not None and not is_real:
        unchecked.append("--max-accuracy-drop")
    if evidence.min_int8_share is not None and not (
        evidence.model or (evidence.engine and evidence.engine.has_precisions)
    ):
        unchecked.append("--min-int8-share")
    if unchecked:
        reason, cure = _why(evidence)
        yield RULE.finding(
            f"{' and '.join(unchecked)} {'was' if len(unchecked) == 1 else 'were'} not checked: {reason}", cure
        )


def _why(evidence: Evidence) -> tuple[str, str]:
    if evidence.model is None:
        return "no model was given", "give the ONNX file before the scale file"
    if evidence.scales is None and not evidence.model.quantized:
        return "there are no scales", "give the calibration cache after the model, or a Q/DQ model"
    if evidence.comparison is None:
        return "the model was not run quantized", "see what was not checked, and why; --strict fails on it"
    if evidence.comparison.samples.kind == "synthetic":
        return "the samples are synthetic", "give real samples with --data"
    return "the samples give nothing to score", "give samples like those of deployment"


RULE = Rule(
    name="limit-not-checked",
    severity="warning",
    summary="A limit that you set could not be checked.",
    needs=(),
    check=check,
    rank=1,
    detects="--min-score, --max-accuracy-drop or --min-int8-share in a run that gave no figure to hold it against. "
    "The report's headline says so too.",
    why="A gate whose cache or samples were forgotten would otherwise pass every model.",
    remedy="Give what is missing. `--strict` or `--fail-on warning` makes such a run fail.",
)
