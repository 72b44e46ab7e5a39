"""What rules may use beside `Rule`, `Evidence`, `Finding` and `NotChecked`. See docs/architecture.md."""

from int8doctor.records.comparison import Comparison, OutputScore, SampleSet, TensorRange
from int8doctor.records.device import (
    ENGINE_MARGIN_DB,
    FLOAT_FLOOR_DB,
    BuildLog,
    DeviceRun,
    Engine,
    EngineLayer,
    LogEvent,
    Precision,
    Target,
    TensorAgreement,
    unexplained_db,
)
from int8doctor.records.model import ModelFacts, QdqProblem
from int8doctor.records.preprocessing import implied_by
from int8doctor.records.report import Severity
from int8doctor.records.rule import RangeSpread
from int8doctor.records.scales import (
    FP16_MAX,
    STEPS,
    TRTEXEC_ALGORITHM,
    ScaleTable,
    Version,
    cache_header,
    dotted,
    is_absurd,
    usable,
)
from int8doctor.wording import counted, listed, number, percent, score_text

__all__ = [
    "ENGINE_MARGIN_DB",
    "FLOAT_FLOOR_DB",
    "FP16_MAX",
    "STEPS",
    "TRTEXEC_ALGORITHM",
    "BuildLog",
    "Comparison",
    "DeviceRun",
    "Engine",
    "EngineLayer",
    "LogEvent",
    "ModelFacts",
    "OutputScore",
    "Precision",
    "QdqProblem",
    "RangeSpread",
    "SampleSet",
    "ScaleTable",
    "Severity",
    "Target",
    "TensorAgreement",
    "TensorRange",
    "Version",
    "cache_header",
    "counted",
    "dotted",
    "implied_by",
    "is_absurd",
    "listed",
    "number",
    "percent",
    "score_text",
    "unexplained_db",
    "usable",
]
