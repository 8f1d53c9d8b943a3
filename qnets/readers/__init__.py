"""Users' image and CSV files as NumPy arrays. This needs no torch, so predicting from files starts quickly."""

from qnets.readers.cells import is_value, name_key
from qnets.readers.features import columns_of, encoded, find_features
from qnets.readers.images import read_images
from qnets.readers.tables import Table, frame_table, read_table, whole_numbers
from qnets.readers.walking import image_paths, images_in, subfolders

__all__ = [
    "Table",
    "columns_of",
    "encoded",
    "find_features",
    "frame_table",
    "image_paths",
    "images_in",
    "is_value",
    "name_key",
    "read_images",
    "read_table",
    "subfolders",
    "whole_numbers",
]
