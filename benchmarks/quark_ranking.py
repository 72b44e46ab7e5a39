"""AMD Quark's per-layer sensitivity ranking on the same samples. Usage: quark_ranking.py MODEL SAMPLES FOLDER"""

import json
import os
import sys
from pathlib import Path

import onnxruntime as ort
from fp32_pass import batches
from quark import onnx as quark

RANKED_SAMPLES = 8


class Reader:
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def layers(spec):
    method = quark.CalibMethod.MinMax
    return quark.QLayerConfig(activation=spec(calibration_method=method), weight=spec(calibration_method=method))


if __name__ == "__main__":
    model, samples, folder = sys.argv[1:]
    os.chdir(folder)  # Quark writes its tables into the working folder
    ranking = Path(folder, "ranking.json")
    ranking.unlink(missing_ok=True)
    feeds = list(batches(ort.InferenceSession(model, providers=["CPUExecutionProvider"]), samples))
    algorithm = quark.AutoMixprecisionConfig(
        target_layer_config=layers(quark.Int16Spec),
        data_size=max(1, RANKED_SAMPLES // len(next(iter(feeds[0].values())))),
        metric_threshold=None,
        sensitivity_cache_file=ranking,
    )
    config = quark.QConfig(global_config=layers(quark.Int8Spec), algo_config=[algorithm])
    quark.ModelQuantizer(config).quantize_model(model, str(Path(folder, "quark.onnx")), Reader(feeds))
    if not json.loads(ranking.read_text()):
        sys.exit("no layer was ranked")
