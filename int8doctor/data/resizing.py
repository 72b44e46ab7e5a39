"""Giving an image the size of the model's input."""

from PIL import Image

from int8doctor.config import Resize
from int8doctor.data.identity import Geometry

_CROP_SHARE = 0.875
_LETTERBOX_GREY = 114

Size = tuple[int, int]
"""Width and height, in Pillow's order."""


def placement(image: Size, wanted: Size, resize: Resize | None) -> Geometry:
    """Where an image of this size lands in the input."""
    # An image of the right size was most likely prepared for this model, so no default applies to it.
    if resize == "stretch" or (resize is None and image == wanted):
        width, height = wanted
    else:
        if resize in (None, "crop"):
            scale = max(round(side / _CROP_SHARE) / own for side, own in zip(wanted, image, strict=True))
        else:
            scale = min(side / own for side, own in zip(wanted, image, strict=True))
        width, height = (max(round(side * scale), 1) for side in image)
    offset = (int((wanted[0] - width) / 2), int((wanted[1] - height) / 2))
    return Geometry(image, wanted, (width / image[0], height / image[1]), offset)


def fitted(image: Image.Image, geometry: Geometry) -> Image.Image:
    size = (round(image.width * geometry.scale[0]), round(image.height * geometry.scale[1]))
    if size != image.size:
        image = image.resize(size, Image.Resampling.BILINEAR)
    if size == geometry.input_size:
        return image
    canvas = Image.new(image.mode, geometry.input_size, (_LETTERBOX_GREY,) * len(image.getbands()))
    canvas.paste(image, (int(geometry.offset[0]), int(geometry.offset[1])))
    return canvas
