"""Finding the images in folders, through links."""

import os
from pathlib import Path

from PIL import Image

ONLY_IDENTIFIED = {"BUFR", "GRIB", "HDF5", "MPEG"}  # Pillow opens these, but cannot decode them
NEED_PLUGINS = (".avif", ".heic", ".heif", ".jxl")  # they count, so that lacking the plugin is an error


def image_paths(folder: Path) -> list[Path]:
    """The image files in and below a folder, sorted. A folder that several links lead to is read once."""
    found, seen, waiting = [], set(), [folder]
    while waiting:
        if (real := (folder := waiting.pop()).resolve()) not in seen:
            seen.add(real)
            found += images_in(folder)
            waiting += reversed(subfolders(folder))
    return found


def images_in(folder: Path) -> list[Path]:
    """The image files in the folder itself, sorted."""
    kinds = Image.registered_extensions()
    readable = Image.OPEN.keys() - ONLY_IDENTIFIED
    suffixes = (*NEED_PLUGINS, *(suffix for suffix, kind in kinds.items() if kind in readable))
    return [path for path in _visible(folder) if path.name.lower().endswith(suffixes) and not path.is_dir()]


def subfolders(folder: Path) -> list[Path]:
    """The folders in a folder, sorted, but for links that lead back to it or above it."""
    entries = _visible(folder)
    if broken := [path for path in entries if not path.suffix and not path.exists()]:
        raise FileNotFoundError(f"the link {broken[0]} leads nowhere; mend or remove it")
    trail = [step.resolve() for step in (folder, *Path(os.path.abspath(folder)).parents)]  # noqa: PTH100 (keeps links)
    return [
        path for path in entries if path.is_dir() and not any(step.is_relative_to(path.resolve()) for step in trail)
    ]


def _visible(folder: Path) -> list[Path]:
    """Leaves out what systems and tools put in folders: .DS_Store, ._photo.jpg, __MACOSX and the like."""
    paths = (path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX")
    return sorted(paths, key=lambda path: path.name)
