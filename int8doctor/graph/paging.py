"""A large network's weights in temporary files, so that of its several versions only the one in use takes memory."""

import mmap
from dataclasses import replace
from tempfile import TemporaryFile, gettempdir
from weakref import WeakSet

import numpy as np

from int8doctor.errors import Int8DoctorError
from int8doctor.graph.network import Network

LARGE_NETWORK_BYTES = 200 << 20
"""From here on, a few copies of the weights outweigh everything else."""
SMALL_CONSTANT_BYTES = 4096
"""Up to this size, a constant is copied as it would be in any network."""
_maps: WeakSet[mmap.mmap] = WeakSet()


def is_large(network: Network) -> bool:
    return network.constant_bytes > LARGE_NETWORK_BYTES


def paged(network: Network, source: Network | None = None) -> Network:
    """Arrays that it shares with its `source` stay the same objects, by which plans tell that their codes still fit."""
    unchanged = source.constants if source else {}
    moved = {
        name: values
        for name, values in network.constants.items()
        if values.dtype == np.float32 and values.nbytes > SMALL_CONSTANT_BYTES and values is not unchanged.get(name)
    }
    if not (moved and is_large(network)):
        return network
    offsets = {}
    try:
        with TemporaryFile() as file:
            for name, values in moved.items():
                offsets[name] = file.tell()
                file.write(np.ascontiguousarray(values).data)
            file.flush()
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise Int8DoctorError(
            f"cannot keep the weights in {gettempdir()}: {error.strerror}; set TMPDIR to a folder with more room"
        ) from error
    _maps.add(pages)
    stored = {name: np.ndarray(values.shape, np.float32, pages, offsets[name]) for name, values in moved.items()}
    return replace(network, constants={**network.constants, **stored})


def page_out() -> None:
    """Whatever is read again comes back by itself."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for pages in list(_maps):
            pages.madvise(mmap.MADV_DONTNEED)
