"""How TensorRT treats each ONNX operator."""

WEIGHTED = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
"""When their second input is a constant."""

VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "Cast"})
"""They relabel memory, so a parser may drop their outputs and the cache may lack them."""

SHUFFLES = VIEWS | {"Transpose", "DepthToSpace", "SpaceToDepth"}

MOVES = SHUFFLES | {"Concat", "Split", "Slice", "Pad", "MaxPool", "GlobalMaxPool", "Resize", "Upsample"}
"""They select or rearrange values without making larger ones."""

BINARY = frozenset({"Add", "Sub", "Mul", "Div", "Sum", "Min", "Max", "Pow", "PRelu"})
RESIDUAL = frozenset({"Add", "Sum", "Min", "Max"})
"""A weighted layer absorbs one of these along with its second activation."""

POINTWISE = (
    BINARY
    | {"Sigmoid", "HardSigmoid", "Tanh"}
    | {"BatchNormalization", "Relu", "LeakyRelu", "Clip", "Elu", "Selu", "Gelu", "Erf", "HardSwish"}
    | {"Softplus", "Softsign", "Mish", "Swish", "Abs", "Neg", "Identity", "Dropout"}
)

INT8_WEIGHTLESS = MOVES | POINTWISE | {"AveragePool", "GlobalAveragePool"}

SHAPE_READERS = frozenset({"Shape", "Size"})
SEQUENCE_WRITERS = frozenset(
    {"SplitToSequence", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceEmpty", "Optional"}
)
SIZED_BY_VALUES = frozenset({"NonZero", "Compress", "Unique"})

MASK_CARRIERS = MOVES | {"Add", "Sub", "Sum", "Mul", "Div", "Min", "Max", "Neg", "Clip", "Where"}
MASK_CARRIERS |= {"Expand", "Tile", "Trilu", "Gather"}
"""They pass an attention mask on towards its Softmax."""
