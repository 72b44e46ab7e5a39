"""The demo's files and a way to run commands, for the tests of engines and of their saved results."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
from click.testing import CliRunner

from int8doctor.api.demo import write_demo_files
from int8doctor.cli import main

SAMPLES = 48


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def report_of(*arguments, exit_code=None):
    """Parsing all of standard output also shows that nothing else was printed there."""
    result = run(*arguments, "--json", "-")
    assert result.exit_code in ((0, 1) if exit_code is None else (exit_code,)), result.output
    return json.loads(result.stdout)


def refusal(*arguments):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (2, ""), result.output
    assert "unexpected" not in result.stderr
    return result.stderr


def findings(report, rule="engine-diverges"):
    return [finding for finding in report["findings"] if finding["rule"] == rule]


def severities(report, rule="engine-diverges"):
    return [finding["severity"] for finding in findings(report, rule)]


def demo_files(folder):
    """`broken` has one range far too wide, and `qdq` is converted from `healthy`."""
    write_demo_files(folder)
    files = SimpleNamespace(
        model=folder / "digits.onnx",
        broken=folder / "digits.cache",
        healthy=folder / "healthy.cache",
        qdq=folder / "healthy.qdq.onnx",
        data=folder / "few.npy",
        all_data=folder / "validation.npy",
        other_data=folder / "calibration.npy",
    )
    np.save(files.data, np.load(files.all_data)[:SAMPLES])
    calibrated = run("calibrate", files.model, "--data", files.other_data, "--method=minmax", "-o", files.healthy)
    converted = run("convert", files.model, files.healthy, "-o", files.qdq)
    assert (calibrated.exit_code, converted.exit_code) == (0, 0)
    return files


def edited_model(source, path, edit):
    model = onnx.load(source)
    edit(model.graph)
    onnx.save(model, path)
    return path


def rename_tensors(graph, names):
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
