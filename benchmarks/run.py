"""Time whole processes side by side, and print their ratios and peak memory as Markdown tables.

This process imports nothing heavy, because a child's peak memory starts from its parent's.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
DOCTOR = (sys.executable, "-m", "int8doctor")
MODELS = {"resnet18": "ResNet-18", "efficientnet": "EfficientNet-Lite0", "yolov8n": "YOLOv8n", "minilm": "MiniLM-L6"}
PEER_MEMORY_GB = 16


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    finished: bool

    def against(self, yardstick):
        if not self.finished:
            return f"stopped at {self.megabytes:,.0f} MB"
        return f"{self.seconds / yardstick.seconds:.1f}x, {self.megabytes:,.0f} MB"


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (PEER_MEMORY_GB << 30,) * 2)


def once(command, is_peer=False):
    """A peer may run out of memory. Our own commands must finish, with a pass or a failed gate."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": ""},
            preexec_fn=limit_memory if is_peer else None,
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds, code = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        finished = code == 0 or (code == 1 and command[:3] == DOCTOR)
        if not finished:
            errors.seek(0)
            print(f"{command[1]}: {errors.read().decode()[-300:]}", file=sys.stderr)
    if not (finished or is_peer):
        sys.exit("a command failed")
    return Cost(seconds, usage.ru_maxrss / 1024, finished)


def in_turns(commands, repeats):
    """Medians. Taking turns spreads the machine's changes of pace over all commands."""
    rounds = [[once(command) for command in commands] for _ in range(repeats)]
    return [
        Cost(statistics.median(c.seconds for c in costs), max(c.megabytes for c in costs), True)
        for costs in zip(*rounds, strict=True)
    ]


def table(*header):
    print()
    row(*header)
    row(*["---"] * len(header))


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def files_of(folder, name):
    return folder / f"{name}.onnx", folder / f"{name}.cache", next(folder.glob(f"{name}.np?"))


def speed(folder, options):
    table("128 samples", "FP32 pass", "`inspect`", "`qdq_loss_debug`", "Quark")
    for name, title in MODELS.items():
        model, cache, data = files_of(folder, name)
        commands = [
            (sys.executable, HERE / "fp32_pass.py", model, data),
            (*DOCTOR, "inspect", model, cache, "--data", data),
        ]
        fp32, ours = in_turns(commands, options.repeats)
        debug = once(
            (sys.executable, HERE / "loss_debug.py", model, model.with_suffix(".qdq.onnx"), data, folder), True
        )
        quark = "not run"
        if options.quark_python and name in options.quark_models:
            quark = once((options.quark_python, HERE / "quark_ranking.py", model, data, folder), True).against(fp32)
        row(title, f"{fp32.seconds:.1f} s, {fp32.megabytes:,.0f} MB", ours.against(fp32), debug.against(fp32), quark)


def samples(folder, options):
    table("ResNet-18", "128 samples", "1,280 samples", "time", "memory")
    model, cache, _ = files_of(folder, "resnet18")
    for words in (
        ("inspect", cache),
        ("calibrate", "-o", folder / "out.cache"),
        ("fix", cache, "--out", folder / "out"),
    ):
        command = (*DOCTOR, words[0], model, *words[1:], "--data", folder / "many.npy", "--max-samples")
        few, many = (once((*command, count)) for count in (128, 1280))
        costs = (f"{cost.seconds:.0f} s, {cost.megabytes:,.0f} MB" for cost in (few, many))
        row(f"`{words[0]}`", *costs, f"{many.seconds / few.seconds:.1f}x", f"{many.megabytes / few.megabytes - 1:+.0%}")


def depth(folder, options):
    table("Generated model", "200 layers", "2,000 layers", "time")
    files = [files_of(folder, f"deep{layers}") for layers in (200, 2000)]
    costs = [once((*DOCTOR, "inspect", model, cache, "--data", data)) for model, cache, data in files]
    row(
        "`inspect`",
        *(f"{c.seconds:.1f} s, {c.megabytes:,.0f} MB" for c in costs),
        f"{costs[1].seconds / costs[0].seconds:.1f}x",
    )


def startup(folder, options):
    table("Start-up", "time", "against the imports")
    commands = {
        "import onnx, onnxruntime": (sys.executable, "-c", "import onnx, onnxruntime"),
        "--help": (*DOCTOR, "--help"),
        "explain range-clips": (*DOCTOR, "explain", "range-clips"),
        "inspect --static": (*DOCTOR, "inspect", *files_of(folder, "resnet18")[:2], "--static"),
    }
    costs = in_turns(list(commands.values()), 2 * options.repeats + 1)
    for title, cost in zip(commands, costs, strict=True):
        row(f"`{title}`", f"{cost.seconds:.2f} s", f"{cost.seconds / costs[0].seconds:.2f}x")


PARTS = {part.__name__: part for part in (speed, samples, depth, startup)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shared", type=Path, help="the folder of test models, caches and images")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quark-python", help="a Python that has amd-quark, which needs its own onnx version")
    parser.add_argument("--quark-models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        once((sys.executable, HERE / "prepare.py", arguments.shared, scratch))
        for name in arguments.parts:
            PARTS[name](Path(scratch), arguments)
