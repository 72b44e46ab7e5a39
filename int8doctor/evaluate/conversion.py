"""Writing a Q/DQ model, and proving that it does what the simulation did."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from int8doctor.backends.sessions import can_run
from int8doctor.backends.whole import WholeRun
from int8doctor.data.samples import Batch
from int8doctor.errors import Int8DoctorError
from int8doctor.evaluate.evaluator import Evaluator
from int8doctor.evaluate.reference import spread
from int8doctor.files import staged_output
from int8doctor.graph.load import load_network
from int8doctor.graph.network import Array
from int8doctor.graph.plugins import upstream_of_plugins
from int8doctor.metrics.noise import decibels, energy, noise, relative
from int8doctor.quant.export import save, to_qdq
from int8doctor.quant.float_layers import overflows_fp16
from int8doctor.quant.plan import Plan
from int8doctor.records.repair import Conversion

_CHECKED_BATCHES = 4
# One value rounded the other way changes all later roundings, so two right implementations
# can be as far apart as two independent draws of the quantization noise.
_MOST_NOISE_RATIO = 4.0
_CLOSE_DB = 40
_FP16_NOISE = 1e-4


def write_qdq(
    evaluator: Evaluator, plan: Plan, sizes: Mapping[str, float], path: Path, fp16: bool = False
) -> Conversion:
    """`sizes` are the tensors' largest known magnitudes, which decide what cannot be FP16."""
    layout = evaluator.reference.model.layout
    fp16_except = None
    if fp16:
        fp16_except = {node.id for g in layout.layers if overflows_fp16(layout, g, sizes) for node in g.nodes}
    model = to_qdq(layout.network, plan, fp16_except)
    with staged_output(path) as draft:
        save(model, draft)
        agreement = _check(evaluator, plan, draft)
    notes = []
    if agreement < _CLOSE_DB:
        notes.append(
            f"The Q/DQ model and the simulation agree to {agreement:.0f} dB, which is within their INT8 noise: one "
            "value rounded the other way changes every later rounding."
        )
    if evaluator.reference.left_out:
        notes.append("The check stopped before the plugin nodes.")
    if fp16_except:
        notes.append("Layers whose values would overflow FP16 stay FP32.")
    return Conversion(
        opset=model.opset_imports[""],
        rounded=tuple(plan.by_tensor),
        int8_share=round(plan.int8_share(layout.layers), 6),
        agreement_sqnr_db=agreement,
        notes=tuple(notes),
    )


def _check(evaluator: Evaluator, plan: Plan, path: Path) -> float:
    """The written file's outputs against the simulation's, in dB."""
    written, _ = upstream_of_plugins(load_network(path), can_run)
    names = [name for name in evaluator.reference.outputs if name in written.producer]
    runs = (
        evaluator.run(evaluator.reference.unquantized),
        evaluator.run(evaluator.reference.unquantized.with_plan(plan)),
        WholeRun(written, Plan(), evaluator.provider, names),
    )

    def work(batch: Batch) -> Array:
        fp32, simulated, converted = (run(batch.feed) for run in runs)
        return np.array(
            [[energy(fp32[n]), noise(fp32[n], simulated[n]), noise(simulated[n], converted[n])] for n in names]
        )

    batches = spread(len(evaluator.samples), _CHECKED_BATCHES)
    signal, quantization, difference = np.sum(list(evaluator.each(work, batches, "Checking the Q/DQ model")), axis=0).T
    agreement = decibels(float(relative(difference, signal).max()))
    if np.any(difference > _MOST_NOISE_RATIO * quantization + _FP16_NOISE * signal):
        raise Int8DoctorError(
            f"the Q/DQ model disagrees with the simulation ({agreement:.0f} dB), so it was not written; "
            "export the float model with opset 13 or later, and try again"
        )
    return agreement
