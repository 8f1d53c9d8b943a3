"""Users' own images, sorted into a folder for each class."""

from pathlib import Path

import numpy as np

from qnets.checks import whole_number
from qnets.data.batches import Batches
from qnets.files import StrPath
from qnets.readers import image_paths, read_images, visible


def image_folder(
    root: StrPath, *, batch_size: int = 256, size: int | tuple[int, int] | None = None, seed: int = 0
) -> tuple[Batches, Batches]:
    """(train, test) from root/train/CLASS/ and root/test/CLASS/ (or val/), or from root/CLASS/ with 20% held out.

    Labels follow the sorted names of the training classes. Images come channels first in [0, 1]: with one
    channel if all are grey, else three.

    Args:
        root: The folder.
        batch_size: Rows in a batch.
        size: Resizes each image to this side, or (height, width). Without it all must have one size.
        seed: Chooses the held-out rows, when there is no test folder.
    """
    root = Path(root).expanduser()
    parts = {folder.name.lower(): folder for folder in _subfolders(root)}
    train_root = parts.get("train", root)
    held_out = [parts[name] for name in ("test", "val", "valid", "validation") if name in parts and "train" in parts]
    classes = [folder.name for folder in _subfolders(train_root)]
    inner = [{folder.name for folder in _subfolders(train_root / name)} for name in classes]
    if "train" not in parts and len(inner) > 1 and len(set.intersection(*inner)) > 1:
        raise ValueError(f"the folders {classes} in {root} look like splits and not classes; name them train and test")
    if "train" in parts and len(parts) > 1 and not held_out:
        raise ValueError(f"{root} has the folders {list(parts)}; name the held-out one test or val, or move it")
    (train_paths, train_labels), *rest = [_labelled(folder, classes) for folder in [train_root, *held_out[:1]]]
    test_paths, test_labels = rest[0] if rest else ([], [])

    if empty := sorted(set(range(len(classes))) - set(train_labels)):
        raise ValueError(f"found no images in the class folder {train_root / classes[empty[0]]}; remove it")
    if len(classes) < 2:
        raise ValueError(f"{train_root} has the one class {classes[0]!r}; expected a subfolder for each of two or more")

    images = read_images(train_paths + test_paths, None if size is None else _height_and_width(size))
    train = Batches(images[: len(train_paths)], np.array(train_labels), batch_size, shuffle=True, classes=classes)
    if not rest:
        return train.split(0.2, seed=seed)
    return train, Batches(images[len(train_paths) :], np.array(test_labels), batch_size, classes=classes)


def _height_and_width(size: int | tuple[int, int]) -> tuple[int, int]:
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return whole_number("size", height), whole_number("size", width)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and visible(path.name))


def _labelled(root: Path, classes: list[str]) -> tuple[list[Path], list[int]]:
    paths: list[Path] = []
    labels: list[int] = []
    for folder in _subfolders(root):
        if folder.name not in classes:
            raise ValueError(f"{folder} is not among the training classes, which are {classes}")
        found = image_paths(folder)
        paths += found
        labels += [classes.index(folder.name)] * len(found)
    if not paths:
        raise ValueError(f"found no images in {root}; expected a subfolder for each class, as in cat/1.png")
    return paths, labels
