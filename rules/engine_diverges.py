"""An engine that is further from FP32 than quantization explains."""

from collections.abc import Iterator

from int8doctor import Evidence, Finding, NotChecked, Rule
from int8doctor.rulekit import (
    ENGINE_MARGIN_DB,
    FLOAT_FLOOR_DB,
    DeviceRun,
    TensorAgreement,
    counted,
    unexplained_db,
)


def check(evidence: Evidence) -> Iterator[Finding]:
    device = evidence.device
    assert device
    if not device.tensors:
        raise NotChecked("the device gave no float tensor to compare; mark one, such as the logits")
    if diverging := [entry for entry in device.tensors if entry.diverges]:
        yield _divergence(evidence, device, diverging)
    else:
        yield _agreement(evidence, device)

    # Two right builds differ from each other by about as much as each does from FP32.
    usual = min((entry.simulated_sqnr_db for entry in device.tensors if entry.is_output), default=0.0)
    if device.batch_sqnr_db is not None and unexplained_db(device.batch_sqnr_db, usual) > 0:
        yield RULE.finding(
            f"the engine's outputs depend on the batch size: at 2 they agree with those at 1 only to "
            f"{device.batch_sqnr_db:.0f} dB (measured on TensorRT)",
            "build for the batch size that you deploy, and check plugins and reshapes that assume one sample",
            severity="warning",
        )
    if device.marking_sqnr_db is not None and unexplained_db(device.marking_sqnr_db, usual) > 0:
        yield RULE.finding(
            f"marking inner tensors changed the engine's outputs: they agree with the unmarked build's only "
            f"to {device.marking_sqnr_db:.0f} dB (measured on TensorRT)",
            "trust the outputs over the inner tensors; a fault that marking removes lies in a fused kernel",
            severity="warning",
        )


def _basis(device: DeviceRun) -> str:
    where = "on TensorRT" if device.source == "tensorrt" else "on the device"
    return f"measured {where}, {counted(device.samples, 'sample')}"


def _figures(evidence: Evidence, entry: TensorAgreement) -> str:
    simulated = f", and {entry.simulated_sqnr_db:.0f} dB simulated" if evidence.comparison else ""
    return f"`{entry.tensor}` has {entry.device_sqnr_db:.0f} dB against FP32 on the device{simulated}"


def _context(evidence: Evidence, device: DeviceRun) -> list[str]:
    """The simulated scores that fall short or that the device's do; without a comparison, the run's notes."""
    if evidence.comparison is None:
        return [note.rstrip(".") for note in device.notes]
    return [
        f"{simulated.metric} of `{simulated.name}` is {measured.value:.3f} on the device, "
        f"and {simulated.value:.3f} simulated on the same samples"
        for simulated, measured in zip(device.simulated_outputs, evidence.comparison.outputs, strict=False)
        if simulated.value is not None
        and measured.value is not None
        and {simulated.status, measured.status} & {"fail", "doubtful"}
    ]


def _agreement(evidence: Evidence, device: DeviceRun) -> Finding:
    outputs = [entry for entry in device.tensors if entry.is_output]
    worst = max(outputs or device.tensors, key=lambda entry: entry.unexplained_db)
    message = (
        "quantization explains this: the engine's distance from FP32 is within what the simulation predicts"
        if evidence.comparison
        else "the engine agrees with FP32"
    )
    return RULE.finding(
        f"{message} ({_basis(device)})",
        "nothing points to TensorRT or a plugin; if accuracy is short, work on the ranges and the inputs",
        severity="note",
        notes=[_figures(evidence, worst), *_context(evidence, device)],
    )


def _divergence(evidence: Evidence, device: DeviceRun, diverging: list[TensorAgreement]) -> Finding:
    first = diverging[0]
    earlier = device.tensors[: device.tensors.index(first)]
    output = next((entry for entry in diverging if entry.is_output), None)
    harmless = output is None and any(entry.is_output for entry in device.tensors)
    notes = [_figures(evidence, entry) for entry in dict.fromkeys([first, output or first])]
    if earlier:
        notes.append(f"the last compared tensor before it, `{earlier[-1].tensor}`, agrees")
    elif device.source == "device-outputs":
        notes.append("no compared tensor agrees before it, as when the device ran other inputs or another model")
    if harmless:
        notes.append("the final outputs are within what quantization explains")
    cause = "quantization explains" if evidence.comparison else "FP16 explains"
    return RULE.finding(
        f"the engine is further from FP32 than {cause}, first at `{first.tensor}` ({_basis(device)})",
        _advice(evidence, device, bool(earlier)),
        severity="warning" if harmless else "error",
        tensors=[first.tensor],
        nodes=evidence.model.nodes_of([first.tensor]) if evidence.model else (),
        notes=[*notes, *_context(evidence, device)],
    )


def _advice(evidence: Evidence, device: DeviceRun, located: bool) -> str:
    fault = "keep that layer in FP32 or try another TensorRT version, and report the fault to its makers"
    if device.source == "tensorrt":
        return f"suspect a TensorRT kernel or a plugin: {fault}"
    if evidence.scales is None:
        return f"if the engine is INT8, give its cache; otherwise check the inputs and FP16 overflow, then {fault}"
    if located:
        return f"check with --log that the build used these scales, then {fault}"
    return (
        "check that the device ran these samples with these scales, and mark inner tensors to find the layer; "
        "`int8doctor export-inputs` prepares both"
    )


RULE = Rule(
    name="engine-diverges",
    severity="error",
    summary="the engine is further from FP32 than quantization explains",
    needs=("device",),
    check=check,
    detects="A tensor from `--device-outputs` or `--backend tensorrt` whose noise against FP32 exceeds the "
    "simulation's by the margin, beyond a floor for FP16. The finding names the first such tensor, and is a "
    "warning when the final outputs are unharmed. Outputs that change with the batch size, or when tensors "
    "are marked, are warnings. An engine that is as good as the simulation, or better, gets a note.",
    why="Better ranges cannot cure a faulty kernel or plugin, an FP16 overflow, or a build that used other "
    "scales. Two right INT8 implementations differ from each other about as much as each does from FP32, so "
    "both are compared with FP32.",
    remedy="Make sure that the device ran the same model, scales and inputs. Then keep the first layer that "
    "differs in FP32, or try another TensorRT version.",
    thresholds={"margin_db": ENGINE_MARGIN_DB, "float_floor_db": FLOAT_FLOOR_DB},
    rank=40,
    explains=("accuracy-loss",),
)
