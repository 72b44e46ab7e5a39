"""Find out why a TensorRT INT8 model lost accuracy, and get it back."""

from int8doctor.config import Settings, load_settings
from int8doctor.errors import InputError, Int8DoctorError
from int8doctor.records.report import Finding, Report
from int8doctor.records.rule import Evidence, NotChecked, Rule
from int8doctor.version import __version__

__all__ = [
    "Evidence",
    "Finding",
    "InputError",
    "Int8DoctorError",
    "NotChecked",
    "Report",
    "Rule",
    "Settings",
    "__version__",
    "load_settings",
]
