"""Commands and scripts that make TensorRT and its front ends build a fix.

Layer names come from the user's model and may hold any character, so each one passes through
the quoting of the language that it lands in, comments included.
"""

import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from int8doctor.records.device import Target
from int8doctor.records.repair import Fallback, Recipe

_CACHE = "calibration.cache"
_QDQ_MODEL = "model.qdq.onnx"
_ENGINE = "model.engine"
_POSTPROCESS = "polygraphy_postprocess.py"
_QDQ_ONLY_MAJOR = 11
_FIRST_WITH_LAYER_FLAGS = (8, 4)
_FIRST_STRONGLY_TYPED_MAJOR = 10


class _Pin(NamedTuple):
    """The types that one network layer must be given."""

    name: str
    precision: str | None
    """None for a layer that stays in INT8 and only writes float."""
    output_type: str
    outputs: int


def trtexec_command(fallback: Fallback, model: str, cache: str | None, target: Target | None = None) -> str:
    """Build INT8 from `cache` with the fallback, or from a Q/DQ model when `cache` is None.

    Layers that trtexec cannot name are listed in comment lines after the command.
    """
    if cache is None:
        return _qdq_command(model, target)
    return _cache_command(_pins(fallback), model, cache)


def recipes(fallback: Fallback, model: str, target: Target | None, *, cache_route: bool = True) -> tuple[Recipe, ...]:
    """For the folder that `fix` writes. Without `cache_route` there is no float model to build."""
    target = target or Target()
    trtexec = Recipe("trtexec", "trtexec.sh", _trtexec_script(fallback, model, target, cache_route))
    modelopt = Recipe("ModelOpt", "modelopt.sh", _modelopt_script(fallback, model, target, cache_route))
    if not cache_route:
        return trtexec, modelopt
    pins = _pins(fallback)
    return (
        trtexec,
        Recipe("Polygraphy", _POSTPROCESS, _polygraphy_script(pins, model, target)),
        Recipe("TensorRT Python API", "tensorrt_snippet.py", _tensorrt_snippet(pins)),
        Recipe("DeepStream", "deepstream.txt", _deepstream_config(pins, model, target)),
        modelopt,
    )


def _pins(fallback: Fallback) -> list[_Pin]:
    pins = {
        node.name: _Pin(node.name, layer.precision, layer.precision, len(node.outputs))
        for layer in fallback.layers
        for node in layer.nodes
    }
    for node in fallback.float_writers:
        pins.setdefault(node.name, _Pin(node.name, None, "fp32", len(node.outputs)))
    return list(pins.values())


def _uses_fp16(pins: Iterable[_Pin]) -> bool:
    return any(pin.precision == "fp16" for pin in pins)


def _comment(text: str) -> str:
    """Comment out every line, whichever character ends it."""
    return "\n".join(f"# {line}".rstrip() for line in text.replace("\0", "").splitlines())


def _name_comments(names: Iterable[str]) -> list[str]:
    return [f"#   {name!r}" for name in names]


def _text(*lines: str) -> str:
    return "\n".join(lines) + "\n"


def _trtexec_can_name(name: str) -> bool:
    """trtexec splits at commas, strips single quotes and expands `*`. No wildcard can be proved safe here."""
    return name.isprintable() and not set(name) & set(",'*")


def _cache_command(pins: list[_Pin], model: str, cache: str, suffix: str = "") -> str:
    """`suffix` is shell text that ends the command."""
    passed = [pin for pin in pins if _trtexec_can_name(pin.name)]
    words = [
        "trtexec",
        f"--onnx={model}",
        "--int8",
        *(["--fp16"] if _uses_fp16(passed) else []),
        f"--calib={cache}",
    ]
    precisions = [f"{pin.name}:{pin.precision}" for pin in passed if pin.precision]
    output_types = [f"{pin.name}:{'+'.join([pin.output_type] * pin.outputs)}" for pin in passed if pin.outputs]
    if precisions or output_types:
        words.append("--precisionConstraints=obey")
    if precisions:
        words.append(f"--layerPrecisions={','.join(precisions)}")
    if output_types:
        words.append(f"--layerOutputTypes={','.join(output_types)}")
    lines = [shlex.join([*words, f"--saveEngine={_ENGINE}"]) + suffix]
    if left_out := [pin.name for pin in pins if not _trtexec_can_name(pin.name)]:
        lines.append(f"# Incomplete: trtexec cannot name these layers. Use the Polygraphy recipe, {_POSTPROCESS}.")
        lines += _name_comments(left_out)
    return "\n".join(lines)


def _predates_strong_typing(target: Target | None) -> bool:
    return bool(target and target.trt_version and target.trt_version[0] < _FIRST_STRONGLY_TYPED_MAJOR)


def _qdq_command(model: str, target: Target | None) -> str:
    types = "--int8" if _predates_strong_typing(target) else "--stronglyTyped"
    return shlex.join(["trtexec", f"--onnx={model}", types, f"--saveEngine={_ENGINE}"])


def _trtexec_script(fallback: Fallback, model: str, target: Target, cache_route: bool) -> str:
    version = target.trt_version
    qdq_title = "# From the Q/DQ model, which holds the ranges and the float layers itself: " + (
        "TensorRT 8 and 9."
        if _predates_strong_typing(target)
        else "TensorRT 10 and 11.\n# On 8 and 9, write --int8 for --stronglyTyped."
    )
    qdq = _qdq_command(_QDQ_MODEL, target)
    heading = ("#!/bin/sh", "# Run in this folder. Further arguments, such as --shapes, go to trtexec.")
    if not cache_route:
        return _text(*heading, "", qdq_title, f'{qdq} "$@"')

    cache_title = "# From the float model, which must be copied here, and the cache: TensorRT 8.4 to 10."
    pins = _pins(fallback)
    dla = " --useDLACore=0 --allowGPUFallback" if target.dla else ""
    command = _cache_command(pins, model, _CACHE, f'{dla} "$@"')
    too_old = bool(version and pins and version[:2] < _FIRST_WITH_LAYER_FLAGS)
    if too_old or (version and version[0] >= _QDQ_ONLY_MAJOR):
        return _text(*heading, "", qdq_title, f'{qdq} "$@"', "", cache_title, _comment(command))
    if not all(_trtexec_can_name(pin.name) for pin in pins):
        command = f"echo 'warning: some layers are not pinned; build with {_POSTPROCESS}' >&2\n{command}"
    return _text(*heading, "", cache_title, command, "", qdq_title, _comment(qdq))


_PIN_FUNCTION = '''

def pin_layers(network):
    """Set each layer's types. TensorRT itself would ignore a name that matches nothing."""
    layers = {layer.name: layer for layer in map(network.get_layer, range(network.num_layers))}
    missing = [name for name in PINNED if name not in layers]
    if missing:
        raise ValueError(f"the network has no layers named {missing}; is it the model that was fixed?")
    for name, (precision, output_type) in PINNED.items():
        layer = layers[name]
        outputs = [(index, layer.get_output(index)) for index in range(layer.num_outputs)]
        floats = [(index, tensor) for index, tensor in outputs if tensor.dtype in (trt.float32, trt.float16)]
        if floats and precision is not None:
            layer.precision = precision
        for index, tensor in floats:
            # A network output keeps its declared type, which the application's buffers rely on.
            layer.set_output_type(index, tensor.dtype if tensor.is_network_output else output_type)

'''


def _pinning_code(pins: list[_Pin]) -> str:
    types = {"fp16": "trt.float16", "fp32": "trt.float32", None: "None"}
    return "\n".join(
        [
            "import tensorrt as trt",
            "",
            "# Layer name: (the type it computes in, or None to leave that to TensorRT; the type it writes)",
            "PINNED = {",
            *(f"    {pin.name!a}: ({types[pin.precision]}, {types[pin.output_type]})," for pin in pins),
            "}",
            _PIN_FUNCTION,
        ]
    )


def _polygraphy_script(pins: list[_Pin], model: str, target: Target) -> str:
    words = ["polygraphy", "convert", _as_operand(model), "--convert-to", "trt", "--int8"]
    words += ["--fp16"] if _uses_fp16(pins) else []
    words += ["--use-dla", "--allow-gpu-fallback"] if target.dla else []
    words += ["--calibration-cache", f"{_CACHE}.copy", "--precision-constraints", "obey"]
    words += ["--trt-network-postprocess-script", _POSTPROCESS, "-o", _ENGINE]
    return _text(
        "# For TensorRT 8.5 to 10. Run in this folder, with the float model copied here.",
        "# Polygraphy gets a copy of the cache: it overwrites one that TensorRT rejects, using random data.",
        "#",
        _comment(f"  cp {_CACHE} {_CACHE}.copy\n  {shlex.join(words)}"),
        "",
        _pinning_code(pins),
        "def postprocess(network):",
        "    pin_layers(network)",
    )


def _as_operand(filename: str) -> str:
    return f"./{filename}" if filename.startswith("-") else filename


def _tensorrt_snippet(pins: list[_Pin]) -> str:
    flags = [
        "INT8",
        *(["FP16"] if _uses_fp16(pins) else []),
        *(["OBEY_PRECISION_CONSTRAINTS"] if pins else []),
    ]
    return _text(
        "# For TensorRT 8.2 to 10. Call apply_fallback(network, config) after parsing the float model.",
        f"# Set config.int8_calibrator to an IInt8EntropyCalibrator2 that reads {_CACHE}.",
        "",
        _pinning_code(pins),
        "def apply_fallback(network, config):",
        "    pin_layers(network)",
        *(f"    config.set_flag(trt.BuilderFlag.{flag})" for flag in flags),
    )


def _deepstream_can_name(name: str) -> bool:
    """The list is split at semicolons and colons, in a key file that trims spaces and reads backslashes."""
    return name.isprintable() and name == name.strip() and not set(name) & set(";:\\")


def _deepstream_config(pins: list[_Pin], model: str, target: Target) -> str:
    names = [pin.name for pin in pins if pin.precision]
    lines = [
        "# Merge into nvinfer's config file, and delete the old engine file so that it is rebuilt.",
        "[property]",
        f"onnx-file={model}" if _deepstream_can_name(model) else f"# Rename {model!r}, and set onnx-file to it.",
        "network-mode=1",
        f"int8-calib-file={_CACHE}",
    ]
    if target.dla:
        lines.append("enable-dla=1")
    if passed := [name for name in names if _deepstream_can_name(name)]:
        lines += [
            "# fp32, because nvinfer's INT8 mode does not enable FP16. It sets no output types and may not",
            "# obey these precisions, so check the engine with `int8doctor inspect --layer-info`.",
            "layer-device-precision=" + ";".join(f"{name}:fp32:gpu" for name in passed),
        ]
    if left_out := [pin.name for pin in pins if pin.name not in passed]:
        lines += [
            "# Incomplete: nvinfer cannot name these layers, or cannot set only their output type.",
            f"# To pin them, build with {_POSTPROCESS} and set model-engine-file to the result.",
            *_name_comments(left_out),
        ]
    return _text(*lines)


def _whole_name_regex(name: str) -> str:
    """ModelOpt matches from the start only, so `Conv_1` alone would also exclude `Conv_10`."""
    escaped = (re.escape(char) if char.isprintable() else f"\\U{ord(char):08x}" for char in name)
    return f"^{''.join(escaped)}$"


def _modelopt_script(fallback: Fallback, model: str, target: Target, cache_route: bool) -> str:
    nodes = [node for layer in fallback.layers for node in layer.nodes]
    needs_fp32 = target.fast_fp16 is False or any(layer.precision == "fp32" for layer in fallback.layers)
    source = shlex.quote(f"--onnx_path={model}") if cache_route else '--onnx_path="${2:?give the float model}"'
    options = [
        "python -m modelopt.onnx.quantization",
        source,
        '--calibration_data_path="${1:?give an .npz file of calibration samples}"',
        "--quantize_mode=int8",
        f"--high_precision_dtype={'fp32' if needs_fp32 else 'fp16'}",
        "--output_path=model.modelopt.onnx",
    ]
    if patterns := dict.fromkeys(_whole_name_regex(node.onnx_name) for node in nodes if node.onnx_name):
        options.append(shlex.join(["--nodes_to_exclude", *patterns]))
    lines = [
        "#!/bin/sh",
        f"# Usage: sh modelopt.sh SAMPLES.npz{'' if cache_route else ' FLOAT_MODEL.onnx'}",
        "# ModelOpt chooses its own ranges, so check its result with `int8doctor inspect`.",
        " \\\n  ".join(options),
    ]
    if unnamed := [node.name for node in nodes if not node.onnx_name]:
        lines.append("# Incomplete: these nodes are unnamed in the ONNX file. Name them, then exclude them too.")
        lines += _name_comments(unnamed)
    return _text(*lines)
