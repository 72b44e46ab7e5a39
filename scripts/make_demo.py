"""Train the demo's digit classifier, and write it with its samples to int8doctor/demo.

Needs scikit-learn, for the images only: `pip install scikit-learn`, then `python scripts/make_demo.py`.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from sklearn.datasets import load_digits

Array = NDArray[Any]
Weights = dict[str, Array]
Backward = Callable[[Array], tuple[Array, ...]]
"""From the gradient of a node's output to those of its inputs."""

FOLDER = Path(__file__).resolve().parents[1] / "int8doctor" / "demo"
SEED = 0
CALIBRATION_SAMPLES = 100
VALIDATION_SAMPLES = 300
EPOCHS = 30
BATCH = 32
LEARNING_RATE = 4e-3
REQUIRED_ACCURACY = 0.97


class Node(NamedTuple):
    op: str
    name: str
    inputs: tuple[str, ...]
    output: str


def network() -> tuple[list[Node], dict[str, tuple[int, ...]]]:
    """The nodes, which both training and export read, and the shapes of their weights."""
    nodes: list[Node] = []
    shapes: dict[str, tuple[int, ...]] = {}

    def add(op: str, name: str, *inputs: str, weight: tuple[int, ...] = (), output: str = "") -> str:
        if weight:
            shapes.update({f"{name}.weight": weight, f"{name}.bias": weight[:1]})
            inputs = (*inputs, f"{name}.weight", f"{name}.bias")
        nodes.append(Node(op, name, inputs, output or f"{name}_out"))
        return nodes[-1].output

    def block(name: str, source: str, width: int) -> str:
        x = add("Conv", f"{name}/conv1", source, weight=(width, width, 3, 3))
        x = add("Relu", f"{name}/relu1", x)
        x = add("Conv", f"{name}/conv2", x, weight=(width, width, 3, 3))
        return add("Relu", f"{name}/relu2", add("Add", f"{name}/add", x, source))

    x = add("Relu", "stem/relu", add("Conv", "stem/conv", "image", weight=(16, 1, 3, 3)))
    x = add("MaxPool", "down/pool", block("block1", x, 16))
    x = add("Relu", "down/relu", add("Conv", "down/conv", x, weight=(32, 16, 3, 3)))
    x = add("Flatten", "head/flatten", add("GlobalAveragePool", "head/pool", block("block2", x, 32)))
    add("Gemm", "head/fc", x, weight=(10, 32), output="logits")
    return nodes, shapes


def windows(x: Array) -> Array:
    return sliding_window_view(np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), (3, 3), axis=(2, 3))


def correlate(x: Array, weight: Array) -> Array:
    return np.tensordot(windows(x), weight, ((1, 4, 5), (1, 2, 3))).transpose(0, 3, 1, 2)


def conv(x: Array, weight: Array, bias: Array) -> tuple[Array, Backward]:
    return correlate(x, weight) + bias[:, None, None], lambda g: (
        correlate(g, weight[:, :, ::-1, ::-1].swapaxes(0, 1)),
        np.tensordot(g, windows(x), ((0, 2, 3), (0, 2, 3))),
        g.sum((0, 2, 3)),
    )


def max_pool(x: Array) -> tuple[Array, Backward]:
    count, channels, height, width = x.shape
    cells = x.reshape(count, channels, height // 2, 2, width // 2, 2)
    peaks = cells.max((3, 5), keepdims=True)
    return peaks.squeeze((3, 5)), lambda g: (((cells == peaks) * g.reshape(peaks.shape)).reshape(x.shape),)


OPS: dict[str, Callable[..., tuple[Array, Backward]]] = {
    "Conv": conv,
    "MaxPool": max_pool,
    "Relu": lambda x: (np.maximum(x, 0), lambda g: (g * (x > 0),)),
    "Add": lambda a, b: (a + b, lambda g: (g, g)),
    "GlobalAveragePool": lambda x: (
        x.mean((2, 3), keepdims=True),
        lambda g: (np.broadcast_to(g / x[0, 0].size, x.shape),),
    ),
    "Flatten": lambda x: (x.reshape(len(x), -1), lambda g: (g.reshape(x.shape),)),
    "Gemm": lambda x, weight, bias: (x @ weight.T + bias, lambda g: (g @ weight, g.T @ x, g.sum(0))),
}
ATTRIBUTES: dict[str, dict[str, Any]] = {
    "Conv": {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]},
    "MaxPool": {"kernel_shape": [2, 2], "strides": [2, 2]},
    "Gemm": {"transB": 1},
}


def gradients(nodes: list[Node], weights: Weights, images: Array, labels: Array) -> Weights:
    """Of the cross-entropy, with smoothed labels so that the logits stay moderate."""
    values, backwards = {"image": images, **weights}, {}
    for node in nodes:
        values[node.output], backwards[node.name] = OPS[node.op](*(values[name] for name in node.inputs))
    odds = np.exp(values["logits"] - values["logits"].max(1, keepdims=True))
    targets = np.eye(10, dtype=np.float32)[labels] * 0.95 + 0.005
    result = {"logits": (odds / odds.sum(1, keepdims=True) - targets) / len(labels)}
    for node in reversed(nodes):
        for name, gradient in zip(node.inputs, backwards[node.name](result[node.output]), strict=True):
            result[name] = result.get(name, 0) + gradient
    return result


def batches(random: np.random.Generator, count: int) -> Iterator[Array]:
    for _ in range(EPOCHS):
        yield from np.array_split(random.permutation(count), count // BATCH)


def train(
    random: np.random.Generator,
    nodes: list[Node],
    shapes: dict[str, tuple[int, ...]],
    images: Array,
    labels: Array,
) -> Weights:
    """Adam, with a learning rate that falls linearly to zero."""
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    for weight in weights.values():
        if weight.ndim > 1:
            weight += random.normal(0, weight[0].size ** -0.5, weight.shape)
    means = {name: np.zeros_like(weight) for name, weight in weights.items()}
    squares = {name: np.zeros_like(weight) for name, weight in weights.items()}
    schedule = list(batches(random, len(images)))
    for step, rows in enumerate(schedule, start=1):
        slopes = gradients(nodes, weights, images[rows], labels[rows])
        rate = LEARNING_RATE * (1 - step / len(schedule)) * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        for name in weights:
            means[name] += 0.1 * (slopes[name] - means[name])
            squares[name] += 0.001 * (slopes[name] ** 2 - squares[name])
            weights[name] -= rate * means[name] / (np.sqrt(squares[name]) + 1e-8)
    return weights


def export(nodes: list[Node], weights: Weights) -> onnx.ModelProto:
    graph = helper.make_graph(
        [helper.make_node(n.op, n.inputs, [n.output], n.name, **ATTRIBUTES.get(n.op, {})) for n in nodes],
        "digits",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 1, 8, 8])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(weight, name) for name, weight in weights.items()],
    )
    model = helper.make_model(
        graph, producer_name="int8doctor", opset_imports=[helper.make_opsetid("", 13)], ir_version=7
    )
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    random = np.random.default_rng(SEED)
    digits = load_digits()
    images, labels = (digits.images[:, np.newaxis] / 16).astype(np.float32), digits.target.astype(np.int64)
    calibration, validation, training = np.split(
        random.permutation(len(images)), [CALIBRATION_SAMPLES, CALIBRATION_SAMPLES + VALIDATION_SAMPLES]
    )
    nodes, shapes = network()
    model = export(nodes, train(random, nodes, shapes, images[training], labels[training])).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"image": images[validation]})
    accuracy = np.mean(logits.argmax(1) == labels[validation])
    if accuracy < REQUIRED_ACCURACY:
        raise SystemExit(f"held-out accuracy is only {accuracy:.1%}; nothing was written")
    (FOLDER / "digits.onnx").write_bytes(model)
    np.save(FOLDER / "calibration.npy", images[calibration])
    np.save(FOLDER / "validation.npy", images[validation])
    np.save(FOLDER / "labels.npy", labels[validation])
    print(f"held-out accuracy: {accuracy:.1%} of {len(validation)} samples")


if __name__ == "__main__":
    main()
