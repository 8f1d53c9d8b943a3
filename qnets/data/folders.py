"""Users' own images, sorted into a folder for each class."""

from pathlib import Path

import numpy as np

from qnets.checks import whole_number
from qnets.data.batches import Batches
from qnets.files import StrPath
from qnets.readers import image_paths, images_in, read_images, subfolders

HELD_OUT = ("test", "val", "valid", "validation")


def image_folder(
    root: StrPath,
    *,
    batch_size: int = 256,
    size: int | tuple[int, int] | None = None,
    seed: int = 0,
    by_class: bool = True,
) -> tuple[Batches, Batches]:
    """(train, test) from root/train/CLASS/ and root/test/CLASS/ (or val/), or from root/CLASS/ with 20% held out.

    Labels follow the sorted names of the training classes. Images come channels first in [0, 1]: with one
    channel if all are grey, else three.

    Args:
        root: The folder.
        batch_size: Rows in a batch.
        size: Resizes each image to this side, or (height, width). Without it all must have one size.
        seed: Chooses the held-out rows, when there is no test folder.
        by_class: Whether those are 20% of each class.
    """
    root = Path(root).expanduser()
    train_root, *held_out = _splits(root)
    classes = [folder.name for folder in subfolders(train_root)]
    (train_paths, train_labels), *rest = [_labelled(folder, classes) for folder in [train_root, *held_out[:1]]]
    test_paths, test_labels = rest[0] if rest else ([], [])

    if empty := sorted(set(range(len(classes))) - set(train_labels)):
        raise ValueError(f"found no images in the class folder {train_root / classes[empty[0]]}; remove it")
    if len(classes) < 2:
        raise ValueError(f"{train_root} has the one class {classes[0]!r}; expected a subfolder for each of two or more")

    images = read_images(train_paths + test_paths, None if size is None else _height_and_width(size))
    train = Batches(images[: len(train_paths)], np.array(train_labels), batch_size, shuffle=True, classes=classes)
    if not rest:
        return train.split(0.2, seed=seed, by_class=by_class)
    return train, Batches(images[len(train_paths) :], np.array(test_labels), batch_size, classes=classes)


def _height_and_width(size: int | tuple[int, int]) -> tuple[int, int]:
    height, width = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    return whole_number("size", height), whole_number("size", width)


def _splits(root: Path) -> list[Path]:
    """The folder of the training classes, and then any folders of held-out ones."""
    parts = {folder.name.lower(): folder for folder in subfolders(root)}
    inner = {name: {folder.name for folder in subfolders(part)} for name, part in parts.items()}
    held_out = [parts[name] for name in HELD_OUT if name in parts]
    if "train" in parts:
        if parts.keys() <= {"train", *HELD_OUT} or (held_out and inner["train"]):
            return [parts["train"], *held_out]
        if len(inner["train"]) > 1 and not images_in(parts["train"]):  # else it cannot hold classes, so it is one
            raise ValueError(
                f"{root} has the folders {list(parts)}; name the held-out one test or val, or move it. "
                "If train is a class, put images directly in it"
            )
    if len(inner) > 1 and len(set.intersection(*inner.values())) > 1:
        names = [folder.name for folder in parts.values()]
        raise ValueError(f"the folders {names} in {root} look like splits and not classes; name them train and test")
    return [root]


def _labelled(root: Path, classes: list[str]) -> tuple[list[Path], list[int]]:
    paths: list[Path] = []
    labels: list[int] = []
    for folder in subfolders(root):
        if folder.name not in classes:
            raise ValueError(f"{folder} is not among the training classes, which are {classes}")
        found = image_paths(folder)
        paths += found
        labels += [classes.index(folder.name)] * len(found)
    if not paths:
        raise ValueError(f"found no images in {root}; expected a subfolder for each class, as in cat/1.png")
    return paths, labels
