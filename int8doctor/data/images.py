"""Image files as samples: decoded, resized and preprocessed on each read."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from int8doctor.config import Settings
from int8doctor.data.batching import Array, Batching, refuse_huge_batch
from int8doctor.data.declared import declared_preprocessing, in_bgr, shape_text
from int8doctor.data.pixels import image_axes, preprocess
from int8doctor.errors import InputError
from int8doctor.files import open_input
from int8doctor.records.preprocessing import PRESETS
from int8doctor.records.samples import InputSpec, Preprocessing, SampleProblem
from int8doctor.wording import counted, listed

_CROP_SHARE = 0.875
_LETTERBOX_GREY = 114
_STRIDE = 32
_LONGEST_DYNAMIC_SIDE = 960

Size = tuple[int, int]
"""Width and height, in Pillow's order."""


class ImageSource:
    def __init__(
        self, batching: Batching, files: Sequence[Path], settings: Settings, fallback: Preprocessing | None
    ) -> None:
        self._spec = _image_input(batching)
        self._files = files
        self._resize = settings.resize
        declared = declared_preprocessing(settings)
        chosen = declared or fallback or PRESETS["unit"]
        if not self._spec.is_float:
            chosen = in_bgr(PRESETS["raw"]) if declared and declared.bgr else PRESETS["raw"]
        self._preprocessing = in_bgr(chosen) if settings.bgr else chosen
        self._assumed = self._spec.is_float and not declared
        self._implied = fallback is not None
        channels, height, width = image_axes(self._spec)
        self._mode = "RGB" if channels == 3 else "L"
        if not (width and height):
            width, height = _dynamic_size(_decode(files[0], self._mode).size, width, height)
        self._size = (width, height)
        refuse_huge_batch(batching.size * channels * height * width)

    def read(self, index: int) -> dict[str, Array]:
        image = _decode(self._files[index], self._mode)
        # An image of the right size was most likely prepared for this model, so no default applies to it.
        if self._resize or image.size != self._size:
            image = _RESIZERS[self._resize or "crop"](image, self._size)
        pixels = np.atleast_3d(np.asarray(image))
        return {self._spec.name: preprocess(pixels, self._spec, self._preprocessing)}

    def describe(self, count: int) -> str:
        return f"{counted(count, 'image')}, {self._preprocessing.description}, {self._resize or 'crop'}"

    def problems(self) -> list[SampleProblem]:
        if not self._assumed:
            return []
        reason = ", as the input's range implies" if self._implied else ""
        return [
            SampleProblem(
                "assumed-preprocessing",
                self._spec.name,
                f"no preprocessing was declared, so one was assumed: {self._preprocessing.description}{reason}",
                "declare the deployment's own with --preprocess, or with --mean and --std",
            )
        ]


def _image_input(batching: Batching) -> InputSpec:
    if len(batching.inputs) > 1:
        raise InputError(
            f"images can feed only one input, but the model has {listed(s.name for s in batching.inputs)}; "
            "pass an .npz or a data-loader script that gives them all"
        )
    if not batching.main.image_layout:
        raise InputError(
            f"input `{batching.main.name}` is {batching.main.dtype} {shape_text(batching.main.shape)}, not a "
            "batch of images with 1 or 3 channels; set its dynamic axes with --shape, or pass an .npy"
        )
    return batching.main


def _dynamic_size(first: Size, width: int | None, height: int | None) -> Size:
    """The first image's proportions, in multiples of the stride that most networks need."""
    if width or height:
        scale = width / first[0] if width else (height or 1) / first[1]
    else:
        scale = min(1, _LONGEST_DYNAMIC_SIDE / max(first))
    free_width, free_height = (
        min(max(round(side * scale / _STRIDE), 1) * _STRIDE, _LONGEST_DYNAMIC_SIDE) for side in first
    )
    return width or free_width, height or free_height


def _decode(path: Path, mode: str) -> Image.Image:
    with open_input(path, "image") as stream:
        try:
            image: Image.Image = Image.open(stream)
            image.load()
            if image.getexif():
                image = ImageOps.exif_transpose(image) or image
            if image.mode.startswith("I"):  # Pillow would clip 16-bit values at 255
                image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
            elif image.mode == "P":
                image = image.convert("RGBA")
            return image if image.mode == mode else image.convert(mode)
        except Image.DecompressionBombError as error:
            raise InputError(f"the image {path.name} has too many pixels; scale it down") from error
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            raise InputError(f"{path.name} is truncated or is not an image; replace or remove it") from error


def _stretch(image: Image.Image, size: Size) -> Image.Image:
    return image if image.size == size else image.resize(size, Image.Resampling.BILINEAR)


def _crop(image: Image.Image, size: Size) -> Image.Image:
    scale = max(round(wanted / _CROP_SHARE) / side for wanted, side in zip(size, image.size, strict=True))
    image = _stretch(image, (round(image.width * scale), round(image.height * scale)))
    left, top = (image.width - size[0]) // 2, (image.height - size[1]) // 2
    return image.crop((left, top, left + size[0], top + size[1]))


def _letterbox(image: Image.Image, size: Size) -> Image.Image:
    scale = min(size[0] / image.width, size[1] / image.height)
    image = _stretch(image, (max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
    canvas = Image.new(image.mode, size, (_LETTERBOX_GREY,) * len(image.getbands()))
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return canvas


_RESIZERS = {"crop": _crop, "stretch": _stretch, "letterbox": _letterbox}
