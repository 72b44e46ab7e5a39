"""The number formats. A new one is a `Format` in its own file, and an entry in `FORMATS`."""

from int8doctor.graph.network import Network, Node
from int8doctor.quant.formats.format import Format, Lifted
from int8doctor.quant.formats.fp8 import Fp8
from int8doctor.quant.formats.int4 import Int4
from int8doctor.quant.formats.int8 import Int8
from int8doctor.quant.formats.mxfp8 import Mxfp8
from int8doctor.quant.formats.nvfp4 import Nvfp4
from int8doctor.quant.formats.pair import QdqPair
from int8doctor.quant.formats.scaling import Scaling

__all__ = ["FORMATS", "FP8", "INT4", "INT8", "MXFP8", "NVFP4", "Format", "Lifted", "Scaling", "read_quantizer"]

INT8, FP8, INT4, NVFP4, MXFP8 = Int8(), Fp8(), Int4(), Nvfp4(), Mxfp8()
FORMATS: dict[str, Format] = {format.name: format for format in (INT8, FP8, INT4, NVFP4, MXFP8)}


def read_quantizer(node: Node, network: Network) -> Lifted | None:
    """The quantizer that ends at this node, if it dequantizes in a form that some format knows."""
    pair = QdqPair.ending_at(node, network)
    return next(filter(None, (format.lift(pair) for format in FORMATS.values())), None) if pair else None
