"""One class index for each sample."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from int8doctor.data.batching import Array
from int8doctor.data.label_table import LabelRow, counts_rows, read_label_table
from int8doctor.data.stored import NPY_MAGIC, ZIP_MAGIC, Spill, open_npy
from int8doctor.errors import InputError
from int8doctor.files import open_input
from int8doctor.wording import counted

Parts = tuple[str, ...]


def load_labels(path: Path, used: int, available: int | None, images: Sequence[Path] = ()) -> Array:
    """Labels for the first `used` of `available` samples, a number that is None when it is unknown."""
    with open_input(path, "label file") as stream:
        start = stream.read(len(NPY_MAGIC))
    if start.startswith(ZIP_MAGIC + b"\x03"):
        raise InputError(f"{path.name} is an .npz or a workbook; save the labels as .npy, text or CSV")
    if start == NPY_MAGIC:
        labels = _from_npy(path)
    else:
        rows = read_label_table(path)
        if images and _names_images(rows, images):
            return np.array(_by_file(rows, images[:used], path.name), np.int64)
        labels = np.array([row.label for row in rows], np.int64)
    if len(labels) < used or (available is not None and len(labels) not in (used, available)):
        raise InputError(
            f"{path.name} holds {counted(len(labels), 'label')} for {counted(available or used, 'sample')}; "
            "give one label for each sample, in the same order"
        )
    return labels[:used]


def _from_npy(path: Path) -> Array:
    stored = open_npy(path, "label file", Spill())
    if len(stored.shape) <= 2:
        values = stored.read(stored.shape)
        if values.ndim == 2 and values.shape[1] > 1:
            if (np.count_nonzero(values, axis=1) == 1).all() and (values.max(axis=1) == 1).all():
                return values.argmax(axis=1).astype(np.int64)
        elif ((values >= 0) & (values.astype(float) < 2**31) & (values == np.floor(values))).all():
            return values.reshape(-1).astype(np.int64)
    raise InputError(f"{path.name} holds neither whole numbers from 0 nor one-hot rows; save one class index a sample")


def _names_images(rows: Sequence[LabelRow], images: Sequence[Path]) -> bool:
    """Row numbers name images only when the images are called 1.jpg, 2.jpg and so on."""
    if rows[0].file is None:
        return False
    names = [row.file or "" for row in rows]
    return not counts_rows(names) or {image.stem for image in images} <= set(names)


def _parts(path: str) -> Parts:
    # macOS stores accented names decomposed, while editors write them composed.
    parts = PurePosixPath(unicodedata.normalize("NFC", path).replace("\\", "/")).parts
    return tuple(part for part in parts if part != "..")


def _by_file(rows: Sequence[LabelRow], images: Sequence[Path], file: str) -> list[int]:
    """A row names an image by the end of its path, with or without the extension."""
    by_name: dict[str, list[tuple[Parts, int]]] = defaultdict(list)
    for row in rows:
        if parts := _parts(row.file or ""):
            by_name[parts[-1]].append((parts, row.label))
    paths = [_parts(image.absolute().as_posix()) for image in images]
    common = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071 - compares whole parts
    owners: dict[Parts, Parts] = {}
    labels = []
    for image, path in zip(images, paths, strict=True):
        shown = "/".join(path[common:])
        candidates = by_name.get(path[-1]) or by_name.get(_parts(image.stem)[-1], [])
        matches = _closest(candidates, path, len(path) - common)
        if not matches:
            raise InputError(f"{file} has no label for {shown}; add a row for it, or remove the image")
        if len({label for _, label in matches}) > 1 or owners.setdefault(matches[0][0], path) != path:
            raise InputError(f"{file} is ambiguous about {shown}; give each image one row, with its folder in the name")
        labels.append(matches[0][1])
    return labels


def _closest(rows: Sequence[tuple[Parts, int]], path: Parts, own_parts: int) -> list[tuple[Parts, int]]:
    """The rows whose folders agree with the path for longest.

    Folders above the last `own_parts` are common to all images, and may differ on the labeller's machine.
    """

    def agreement(parts: Parts) -> int:
        pairs = zip(parts[-2::-1], path[-2::-1], strict=False)
        shared = next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(parts), len(path)) - 1) + 1
        return shared if shared >= min(len(parts), own_parts) else 0

    scores = [agreement(parts) for parts, _ in rows]
    best = max(scores, default=0)
    return [row for row, score in zip(rows, scores, strict=True) if score and score == best]
