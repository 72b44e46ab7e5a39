"""One rival of weight_race.py: `python weight_race_rivals.py RIVAL MODEL SAMPLES.npz OUT.onnx`.

It runs in the rivals' own environment. Every rival gets TensorRT's limits: signed symmetric INT8,
one scale for each activation and one for each output channel of the weights.
"""

import os
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

os.environ["NNCF_CI"] = "1"  # no telemetry


def modelopt(model, samples, out, method):
    from modelopt.onnx.quantization import quantize

    shapes = ",".join(f"{name}:{'x'.join(map(str, (1, *values.shape[1:])))}" for name, values in samples.items())
    # An FP16 remainder would turn an attention mask's constant into -inf.
    quantize(
        model,
        quantize_mode="int8",
        calibration_data=samples,
        calibration_method=method,
        calibration_shapes=shapes,
        calibration_eps=["cpu"],
        high_precision_dtype="fp32",
        output_path=out,
    )


def nncf(model, samples, out):
    """With its bias correction, and for a transformer with its SmoothQuant."""
    import nncf
    from nncf.common.hardware.defines import QConfigSpace
    from nncf.common.quantization.structs import QuantizationScheme
    from nncf.quantization.advanced_parameters import QuantizationParameters

    # None of its hardware tables offers signed activations alone; it would give unsigned ones an extra bit.
    offered = QConfigSpace.get_all_qconfigs
    QConfigSpace.get_all_qconfigs = lambda space: offered(replace(space, signedness_to_force=True))
    proto = onnx.load(model)
    if max(entry.version for entry in proto.opset_import if not entry.domain) < 13:
        proto = onnx.version_converter.convert_version(proto, 13)
    count = len(next(iter(samples.values())))
    feeds = [{name: values[index : index + 1] for name, values in samples.items()} for index in range(count)]
    limits = partial(QuantizationParameters, mode=QuantizationScheme.SYMMETRIC, signedness_to_force=True)
    quantized = nncf.quantize(
        proto,
        nncf.Dataset(feeds),
        preset=nncf.QuantizationPreset.PERFORMANCE,
        subset_size=count,
        model_type=nncf.ModelType.TRANSFORMER if "attention_mask" in samples else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.DISABLE,
            activations_quantization_params=limits(per_channel=False),
            weights_quantization_params=limits(per_channel=True),
        ),
    )
    onnx.save(quantized, out)


RIVALS = {
    "modelopt-entropy": partial(modelopt, method="entropy"),
    "modelopt-max": partial(modelopt, method="max"),
    "nncf": nncf,
}

if __name__ == "__main__":
    rival, model, samples, out = sys.argv[1:]
    RIVALS[rival](model, dict(np.load(samples)), out)
