"""Public data sets. Each loader returns (train, test): float images in [0, 1], channels first, train shuffled."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from qnets.data.batches import Batches
from qnets.files import StrPath

DIGITS = tuple("0123456789")


class DataUnavailableError(OSError):
    """A data set is neither on the disk, whole, nor to be had from the network."""


def mnist(root: StrPath | None = None, *, batch_size: int = 256) -> tuple[Batches, Batches]:
    """MNIST: 60,000 and 10,000 digits (1, 28, 28). `root` defaults to `QNETS_DATA`, then the user's cache folder."""
    train, test = _fetch("MNIST", root, "MNIST/raw", "its four .gz files", patience=3)
    return _pair(train.data[:, None], train.targets, test.data[:, None], test.targets, batch_size, DIGITS)


def fashion_mnist(root: StrPath | None = None, *, batch_size: int = 256) -> tuple[Batches, Batches]:
    """Fashion-MNIST: 60,000 and 10,000 garments (1, 28, 28). `root` is as for `mnist`."""
    train, test = _fetch("FashionMNIST", root, "FashionMNIST/raw", "its four .gz files", patience=10)
    return _pair(train.data[:, None], train.targets, test.data[:, None], test.targets, batch_size, train.classes)


def cifar10(root: StrPath | None = None, *, batch_size: int = 256) -> tuple[Batches, Batches]:
    """CIFAR-10: 50,000 and 10,000 photographs (3, 32, 32). `root` is as for `mnist`."""
    train, test = _fetch("CIFAR10", root, "", "cifar-10-python.tar.gz", patience=30)
    images = [part.data.transpose(0, 3, 1, 2) for part in (train, test)]
    return _pair(images[0], train.targets, images[1], test.targets, batch_size, train.classes)


def mnist_sample(*, batch_size: int = 256) -> tuple[Batches, Batches]:
    """The first 6,000 training and 2,000 test digits of MNIST, which ship in the package.

    MNIST is by Yann LeCun, Corinna Cortes and Christopher J. C. Burges, under CC BY-SA 3.0.
    """
    with resources.files("qnets.data").joinpath("mnist_sample.npz").open("rb") as file, np.load(file) as parts:
        return _pair(parts["train_x"], parts["train_y"], parts["test_x"], parts["test_y"], batch_size, DIGITS)


def _pair(train_x: Any, train_y: Any, test_x: Any, test_y: Any, batch_size: int, names: Any) -> tuple[Batches, Batches]:
    train = Batches(train_x, train_y, batch_size, shuffle=True, classes=names)
    return train, Batches(test_x, test_y, batch_size, classes=names)


def _fetch(name: str, root: StrPath | None, folder: str, files: str, patience: float) -> list[Any]:
    """torchvision's train and test sets. `patience` is how many seconds a silent server gets."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "qnets")
    root = Path(root or os.environ.get("QNETS_DATA") or cache).expanduser()
    try:
        with _in_turn(root / f".{name}.lock"):
            try:
                return _through_torchvision(name, root, patience)
            except TimeoutError:  # a server answered and then stalled, so there is a network, if a slow one
                return _through_torchvision(name, root, 30)
    except Exception as error:  # a damaged file raises whatever its parser trips on
        raise DataUnavailableError(
            f"{name} could be neither read nor downloaded ({' '.join(str(error).split())}). Remove any damaged "
            f"copy, and put {files} in {root / folder}, or set QNETS_DATA to a folder that has the data."
        ) from error


@contextmanager
def _in_turn(lock: Path) -> Iterator[None]:
    """Lets one process in at a time, so that no rank of a torchrun reads a file that another is still writing."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # the folder is read-only, or its file system has no locks
            stack.enter_context(FileLock(lock))
        yield


def _through_torchvision(name: str, root: Path, patience: float) -> list[Any]:
    from torchvision import datasets  # here, as it takes a second that the other loaders need not wait

    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(patience)  # torchvision has no option for it, and would wait for ever
    try:
        return [getattr(datasets, name)(str(root), train=train, download=True) for train in (True, False)]
    finally:
        socket.setdefaulttimeout(timeout)
