"""Image files."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

ONLY_IDENTIFIED = {"BUFR", "GRIB", "HDF5", "MPEG"}  # Pillow opens these, but cannot decode them


def visible(name: str) -> bool:
    """False for what systems and tools leave in folders: .DS_Store, ._photo.jpg, __MACOSX and the like."""
    return not name.startswith(".") and name != "__MACOSX"


def image_paths(folder: Path) -> list[Path]:
    """The image files in and below a folder, sorted. HEIC counts, so that lacking its plugin is an error."""
    kinds = Image.registered_extensions()
    suffixes = (".heic", *(suffix for suffix, kind in kinds.items() if kind in Image.OPEN.keys() - ONLY_IDENTIFIED))
    found = []
    for parent, folders, names in os.walk(folder, onerror=_raise):
        folders[:] = sorted(filter(visible, folders))
        found += [Path(parent, name) for name in sorted(filter(visible, names)) if name.lower().endswith(suffixes)]
    return found


def _raise(error: OSError) -> None:
    """os.walk would pass over a folder that it cannot read."""
    raise error


def read_images(paths: Sequence[Path], size: tuple[int, int] | None = None, channels: int | None = None) -> np.ndarray:
    """Bytes (N, channels, height, width), upright. Unless told, there is one channel if all are grey, else three."""
    images = [_read(path, size, channels) for path in paths]
    stack = np.empty((len(images), channels or max(map(len, images)), *images[0].shape[1:]), np.uint8)
    for index, image in enumerate(images):
        if image.shape[1:] != stack.shape[2:]:
            raise ValueError(
                f"{paths[index]} has (height, width) {image.shape[1:]} but {paths[0]} has {stack.shape[2:]}; "
                "give a size to resize them to"
            )
        stack[index] = image
    return stack


def _read(path: Path, size: tuple[int, int] | None, channels: int | None) -> np.ndarray:
    try:
        image: Image.Image
        with Image.open(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise ValueError("its pixels are floats, which have no fixed range; save it with 8 or 16 bits")
        if image.mode.startswith("I"):  # 16 bits, which convert() would clip and not scale
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:  # as a viewer shows it; the colour under a clear pixel is arbitrary
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        grey = channels == 1 or Image.getmodebase(image.mode) == "L"
        image = image.convert("L" if grey else "RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error
    if size:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
