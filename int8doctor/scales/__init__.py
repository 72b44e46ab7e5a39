"""Scale files: recognised, read and written."""

from int8doctor.records.scales import cache_header
from int8doctor.scales.cache import format_cache
from int8doctor.scales.names import guess_input, is_helper_name
from int8doctor.scales.read import read_scales

__all__ = ["cache_header", "format_cache", "guess_input", "is_helper_name", "read_scales"]
