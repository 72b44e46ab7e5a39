"""Every option, as the command line, `int8doctor.toml` and the API give it."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from int8doctor.errors import InputError
from int8doctor.files import read_text
from int8doctor.records.comparison import FormatName, Task

CONFIG_NAME = "int8doctor.toml"

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Method = Literal["entropy", "minmax", "percentile", "mse"]


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The options of all commands. Each is its flag's name with underscores; see docs/reference.md."""

    data: Path | None = None
    labels: Path | None = None
    preprocess: Literal["unit", "signed", "imagenet", "caffe", "raw"] | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False
    resize: Literal["crop", "stretch", "letterbox"] | None = None
    shape: tuple[str, ...] = ()
    max_samples: Annotated[int, msgspec.Meta(ge=1)] | None = None
    reference: Path | None = None
    validation: Path | None = None
    decoder: str | None = None
    metric: Path | None = None
    keep_float: tuple[str, ...] = ()
    plan: Path | None = None

    log: Path | None = None
    layer_info: Path | None = None
    device_outputs: Path | None = None
    profile: Path | None = None
    float_profile: Path | None = None
    compile: bool = False
    backend: Literal["simulated", "tensorrt"] = "simulated"
    provider: Literal["cpu", "cuda"] = "cpu"
    gpu: str | None = None
    dla: bool = False
    trt_version: str | None = None
    static: bool = False

    fail_on: Literal["error", "warning", "never"] = "error"
    min_score: Share | None = None
    max_accuracy_drop: Share | None = None
    min_int8_share: Share | None = None
    task: Task | None = None
    strict: bool = False
    baseline: Path | None = None
    ignore: tuple[str, ...] = ()
    rules_dir: tuple[Path, ...] = ()

    method: Method = "entropy"
    percentile: Annotated[float, msgspec.Meta(gt=50, le=100)] = 99.99
    fp16: bool = False
    format: FormatName | None = None
    change_weights: bool = False

    out: Path | None = None
    json: Path | None = None
    html: Path | None = None
    markdown: Path | None = None
    junit: Path | None = None
    csv: Path | None = None
    anonymize: bool = False
    pictures: bool = False

    def input_files(self) -> dict[str, Path]:
        """The files that these options read, by role."""
        roles: tuple[str, ...] = ("data", "labels", "reference", "log", "layer_info", "device_outputs", "baseline")
        roles += ("validation", "metric", "plan", "profile", "float_profile")
        return {role.replace("_", "-"): path for role in roles if (path := getattr(self, role))}


_REPEATABLE = ("mean", "std", "shape", "ignore", "rules_dir", "keep_float")


def _convert(options: dict[str, Any], origin: str, folder: Path) -> Settings:
    def to_path(_: type, value: object) -> Path:
        if not isinstance(value, str | Path):
            raise TypeError("Expected a path")
        return Path(value) if str(value) == "-" else folder / value

    for key in _REPEATABLE:
        if not isinstance(options.get(key, ()), list | tuple):
            options[key] = [options[key]]
    try:
        return msgspec.convert(options, Settings, dec_hook=to_path)
    except msgspec.ValidationError as error:
        raise InputError(f"{origin}: {error}; `int8doctor inspect --help` lists the options") from error


def checked(settings: Settings | None) -> Settings:
    """Validate settings that a program built, and accept strings as their paths."""
    return _convert(msgspec.structs.asdict(settings or Settings()), "bad option", Path())


def load_settings(path: Path | str) -> Settings:
    """Read an `int8doctor.toml`. Its paths are relative to its own folder."""
    path = Path(path)
    if path.is_file() and not path.stat().st_size:
        return Settings()
    try:
        table = msgspec.toml.decode(read_text(path, "config file"))
    except msgspec.DecodeError as error:
        raise InputError(f"{path.name} is not valid TOML: {error}") from error
    return _convert({key.replace("-", "_"): value for key, value in table.items()}, path.name, path.parent)
