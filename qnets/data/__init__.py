"""Data sets as tensors in memory."""

from qnets.data.batches import Batches
from qnets.data.folders import image_folder
from qnets.data.kaggle import digit_images_csv, digits_csv
from qnets.data.public import DataUnavailableError, cifar10, fashion_mnist, mnist, mnist_sample
from qnets.data.tables import table, table_rows

__all__ = [
    "Batches",
    "DataUnavailableError",
    "cifar10",
    "digit_images_csv",
    "digits_csv",
    "fashion_mnist",
    "image_folder",
    "mnist",
    "mnist_sample",
    "table",
    "table_rows",
]
