"""The CSV files of Kaggle's Digit Recognizer."""

import numpy as np
import torch
from torch import Tensor

from qnets.data.batches import Batches
from qnets.data.public import DIGITS
from qnets.files import StrPath
from qnets.readers import read_table, whole_numbers

PIXELS = [f"pixel{index}" for index in range(28 * 28)]


def digits_csv(path: StrPath, *, batch_size: int = 256) -> Batches:
    """Shuffled batches of digits (1, 28, 28) in [0, 1] from a file with columns label, pixel0, …, pixel783."""
    table = read_table(path, ["label", *PIXELS])
    labels = whole_numbers(table, table.find(["label"]), 9)[:, 0].astype(np.int64)
    images = whole_numbers(table, table.find(PIXELS), 255).reshape(-1, 1, 28, 28)
    return Batches(images, labels, batch_size, shuffle=True, classes=DIGITS)


def digit_images_csv(path: StrPath) -> Tensor:
    """The images (N, 1, 28, 28) in [0, 1] of such a file, in its order. It needs no label column."""
    table = read_table(path, PIXELS)
    return torch.from_numpy(whole_numbers(table, table.find(PIXELS), 255)).reshape(-1, 1, 28, 28) / 255
