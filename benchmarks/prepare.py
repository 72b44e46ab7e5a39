"""Write the benchmark's models, caches and samples. Usage: prepare.py SHARED FOLDER"""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
from fp32_pass import batches
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from onnxruntime import InferenceSession, quantization

import int8doctor
from int8doctor import Settings
from int8doctor.data.load import load_samples
from int8doctor.graph.load import load_network

SAMPLES = 128
VISION = {
    "resnet18": ("resnet18", "one-too-wide", "imagenet", "crop"),
    "efficientnet": ("efficientnet_lite0", "depthwise-too-wide", "signed", "crop"),
    "yolov8n": ("yolov8n_w8", "detector-entropy", "unit", "letterbox"),
}


def vision(shared, folder, name):
    model, cache, preprocess, resize = VISION[name]
    shutil.copyfile(shared / f"models/{model}.onnx", folder / f"{name}.onnx")
    shutil.copyfile(shared / f"cases/{cache}.cache", folder / f"{name}.cache")
    images = shared / "images/imagenet/validation"
    settings = Settings(data=images, preprocess=preprocess, resize=resize, max_samples=SAMPLES)
    samples = load_samples(load_network(folder / f"{name}.onnx").inputs, settings)
    np.save(folder / f"{name}.npy", np.concatenate([values for batch in samples for values in batch.feed.values()]))


def transformer(folder):
    model, data = folder / "minilm.onnx", folder / "minilm.npz"
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), model)
    random = np.random.default_rng(0)
    mask = (np.arange(128) < random.integers(20, 128, (SAMPLES, 1))).astype(np.int64)
    np.savez(
        data, input_ids=random.integers(1000, 20000, mask.shape) * mask, attention_mask=mask, token_type_ids=0 * mask
    )
    int8doctor.calibrate(model, folder / "minilm.cache", Settings(data=data, method="minmax", max_samples=32))


def deep(folder, depth):
    """A chain of convolutions that are close to the identity, so that values survive any depth."""
    random, nodes, weights, tensor = np.random.default_rng(0), [], [], "x"
    for index in range(depth):
        kernel = np.eye(16) + random.normal(size=(16, 16)) / 300
        weights.append(numpy_helper.from_array(kernel.astype(np.float32)[..., None, None], f"w{index}"))
        nodes.append(helper.make_node("Conv", [tensor, f"w{index}"], [f"c{index}"]))
        nodes.append(helper.make_node("Relu", [f"c{index}"], [tensor := f"r{index}"]))
    edges = ([helper.make_tensor_value_info(name, 1, [1, 16, 16, 16])] for name in ("x", tensor))
    graph = helper.make_graph(nodes, "deep", *edges, weights)
    model, data = folder / f"deep{depth}.onnx", folder / f"deep{depth}.npy"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), model)
    np.save(data, random.random((32, 16, 16, 16), np.float32))
    int8doctor.calibrate(model, model.with_suffix(".cache"), Settings(data=data, method="minmax"))


def for_loss_debug(model, data):
    """`qdq_loss_debug` pairs tensors by the names that onnxruntime's own quantizer gives them."""
    feeds = batches(InferenceSession(model), str(data))

    class Reader(quantization.CalibrationDataReader):
        remaining = 2

        def get_next(self):
            self.remaining -= 1
            return next(feeds) if self.remaining >= 0 else None

    quantization.quantize_static(model, model.with_suffix(".qdq.onnx"), Reader())


if __name__ == "__main__":
    shared, folder = map(Path, sys.argv[1:])
    for name in VISION:
        vision(shared, folder, name)
    transformer(folder)
    for name in (*VISION, "minilm"):
        for_loss_debug(folder / f"{name}.onnx", next(folder.glob(f"{name}.np?")))
    np.save(folder / "many.npy", np.tile(np.load(folder / "resnet18.npy"), (10, 1, 1, 1)))
    for depth in (200, 2000):
        deep(folder, depth)
