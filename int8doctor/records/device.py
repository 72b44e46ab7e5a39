"""The deployment target, and the evidence that comes back from it."""

from typing import Literal

from msgspec import Struct

from int8doctor.records.scales import Version

Precision = Literal["int8", "fp16", "fp32", "other"]


class Target(Struct, frozen=True, kw_only=True):
    """Where the engine will run. None means unknown."""

    gpu: str | None = None
    compute_capability: tuple[int, int] | None = None
    fast_fp16: bool | None = None
    fast_int8: bool | None = None
    dla: bool = False
    """The engine is meant for DLA."""
    trt_version: Version | None = None


class EngineTensor(Struct, frozen=True):
    name: str
    precision: Precision


class EngineLayer(Struct, frozen=True, kw_only=True):
    name: str
    kind: str = ""
    nodes: tuple[str, ...] = ()
    """The network layers fused into this one, by their own names."""
    weighted: bool = False
    """A convolution, deconvolution or matrix multiply."""
    precision: Precision | None = None
    """What the layer computes in; None when the file gives only names."""
    inputs: tuple[EngineTensor, ...] = ()
    outputs: tuple[EngineTensor, ...] = ()
    opaque: bool = False
    """A compiled ForeignNode region: `precision` is its border's, and `nodes` may be only its ends."""


class Engine(Struct, frozen=True):
    layers: tuple[EngineLayer, ...]

    @property
    def has_precisions(self) -> bool:
        return any(layer.precision for layer in self.layers)


class LogEvent(Struct, frozen=True):
    """One kind of message in a build log, however often it was printed."""

    kind: str
    line: int
    """Where it first appears."""
    subjects: tuple[str, ...] = ()
    """The tensors, weights or nodes that it names."""


class BuildLog(Struct, frozen=True, kw_only=True):
    events: tuple[LogEvent, ...] = ()
    trt_version: Version | None = None
    gpu: str | None = None
    compute_capability: tuple[int, int] | None = None
    engine: Engine | None = None

    def event(self, kind: str) -> LogEvent | None:
        return next((event for event in self.events if event.kind == kind), None)


class TensorAgreement(Struct, frozen=True):
    """One tensor of a real engine. Each figure is a signal-to-noise ratio against FP32."""

    tensor: str
    is_output: bool
    device_sqnr_db: float
    simulated_sqnr_db: float


class DeviceRun(Struct, frozen=True, kw_only=True):
    """A real engine's values beside the simulation's, in graph order."""

    source: Literal["tensorrt", "device-outputs"]
    samples: int
    tensors: tuple[TensorAgreement, ...]
    marking_sqnr_db: float | None = None
    """Final outputs of the builds with marked tensors against the unmarked build; the worst."""
    batch_sqnr_db: float | None = None
    """Final outputs at batch size 2 against batch size 1."""
