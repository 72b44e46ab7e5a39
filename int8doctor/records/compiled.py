"""What NVIDIA's builder made of a model. It planned an engine, and nothing ran."""

from msgspec import Struct


class CompiledLayer(Struct, frozen=True, kw_only=True):
    """A convolution, or a matrix multiply by weights."""

    nodes: tuple[str, ...]
    op: str
    format: str
    """int8, fp8, int4, nvfp4 or mxfp8; or fp16, bf16 or fp32; or unknown where the plan does not list it."""
    wanted: str | None = None
    """The format that the model's Q/DQ nodes ask for; None for a float layer."""
    weights_only: bool = False
    """The weights are stored in `format`, and widened to float for the arithmetic."""

    @property
    def fell_back(self) -> bool:
        """Leaving aside ConvTranspose, for which this compiler, unlike TensorRT, has only float kernels."""
        return self.wanted is not None and self.format not in (self.wanted, "unknown") and self.op != "ConvTranspose"


class Compiled(Struct, frozen=True, kw_only=True):
    compiler: str
    target: str
    """The GPU that it built for, such as `SM 89`."""
    built: bool
    errors: tuple[str, ...] = ()
    """In the compiler's words."""
    layers: tuple[CompiledLayer, ...] = ()
    refused_nodes: tuple[str, ...] = ()
    finished: bool = True
    """False when the compiler crashed, ran out of time or lacks a plugin, which says nothing about the model."""

    @property
    def refused(self) -> bool:
        return self.finished and not self.built
