"""`convert`: a model and its cache as one Q/DQ model."""

from pathlib import Path

from msgspec import structs

from int8doctor.api.loading import prepare, protect_inputs
from int8doctor.config import Settings, checked
from int8doctor.errors import InputError
from int8doctor.evaluate.conversion import write_qdq
from int8doctor.files import guarded
from int8doctor.quant.loaded import LoadedModel
from int8doctor.quant.placement import missing_ranges
from int8doctor.records.progress import Progress, no_progress
from int8doctor.records.repair import Conversion
from int8doctor.records.scales import usable
from int8doctor.scales import read_scales
from int8doctor.wording import counted, listed

_ADVICE = "`int8doctor inspect` says more, and `int8doctor fix` repairs it"


@guarded()
def convert(
    model: Path | str,
    scales: Path | str,
    output: Path | str,
    settings: Settings | None = None,
    *,
    progress: Progress = no_progress,
) -> Conversion:
    """Write a Q/DQ model to `output`, once it is shown to agree with the simulation."""
    model, scales, output, settings = Path(model), Path(scales), Path(output), checked(settings)
    protect_inputs([output], [model, scales], settings)
    table = read_scales(scales)
    evaluator = prepare(model, table, settings, progress)
    loaded = evaluator.reference.model
    _refuse_unfit(loaded, model, scales)
    sizes = {name: size for name, size in table.ranges().items() if usable(size)}
    conversion = write_qdq(evaluator, loaded.candidate, sizes, output, settings.fp16)
    if missing := [layer.name for layer in missing_ranges(loaded.layout, table)]:
        note = f"{counted(len(missing), 'layer')} stayed in float for want of ranges: {listed(missing)}."
        return structs.replace(conversion, notes=(note, *conversion.notes))
    return conversion


def _refuse_unfit(loaded: LoadedModel, model: Path, scales: Path) -> None:
    if loaded.quantized:
        raise InputError(f"{model.name} is already quantized; give the float model, or use `fix`")
    if loaded.scales_are_foreign:
        raise InputError(f"{scales.name} belongs to another model or export; {_ADVICE}")
    if not loaded.plan.roundings:
        raise InputError(f"{scales.name} puts no layer of {model.name} in INT8; {_ADVICE}")
    if bad := [rounding.tensor for rounding in loaded.plan.roundings if not usable(rounding.quantizer.scale)]:
        raise InputError(f"{scales.name} has zero, negative or non-finite scales on {listed(bad)}; {_ADVICE}")
