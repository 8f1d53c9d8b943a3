"""Users' image and CSV files as NumPy arrays. This needs no torch, so predicting from files starts quickly."""

from qnets.readers.images import image_paths, read_images, visible
from qnets.readers.tables import Table, read_table, whole_numbers

__all__ = ["Table", "image_paths", "read_images", "read_table", "visible", "whole_numbers"]
