"""Classifying users' files with a packed model, for `qnets predict`."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from qnets.engine import PackedModel
from qnets.graph import Graph
from qnets.readers import image_paths, read_images, read_table, whole_numbers

IMAGES_AT_ONCE = 256


def predictions_csv(packed: PackedModel, inputs: Sequence[Path], ignored: Sequence[str] = ()) -> str:
    """CSV with the columns row (from 1) or file, then label and class."""
    graph = packed.graph
    if len(graph.values[-1].shape) != 1 or graph.values[-1].size < 2:
        raise ValueError(
            f"expected a model with an output for each class, but its output's shape is {graph.values[-1].shape}"
        )
    if missing := [path for path in inputs if not path.exists()]:
        raise FileNotFoundError(f"there is no file {missing[0]}")
    if any(path.suffix.lower() in (".csv", ".tsv", ".txt") for path in inputs):
        if len(inputs) > 1:
            raise ValueError("give one CSV file, or images, and not a mixture")
        labels = packed(_rows(graph, inputs[0], ignored)).argmax(1)
        key, sources = "row", [str(row) for row in range(1, len(labels) + 1)]
    else:
        if not (paths := input_files(inputs)):
            raise ValueError(f"found no images in {inputs[0]}")
        labels = np.concatenate([packed(batch).argmax(1) for batch in _images(graph, paths)])
        key, sources = "file", [_inert(str(path)) for path in paths]
    names = [_inert(name) for name in graph.classes] or range(graph.values[-1].channels)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([key, "label", "class"])
    writer.writerows((source, label, names[label]) for source, label in zip(sources, labels.tolist(), strict=True))
    return text.getvalue()


def input_files(inputs: Sequence[Path]) -> list[Path]:
    """The paths, with each folder replaced by its images."""
    return [found for path in inputs for found in (image_paths(path) if path.is_dir() else [path])]


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _rows(graph: Graph, path: Path, ignored: Sequence[str]) -> np.ndarray:
    """The columns in the file's order, but for "label". Those named pixel0, pixel1, … are bytes, taken by name."""
    table, size = read_table(path, keep_empty_rows=graph.missing), math.prod(graph.input_shape)
    skipped = {"label", *(name.lower() for name in ignored)}
    names = [name for name in table.columns if name not in skipped]
    pixel_names = [f"pixel{index}" for index in range(size)]
    if named_pixels := set(pixel_names) <= set(names) and f"pixel{size}" not in names:
        names = pixel_names
    if len(names) != size:
        hint = "drop others with --ignore" if len(names) > size else "does each row have them all?"
        raise ValueError(f"{path} has {len(names)} feature columns and the model takes {size}; {hint}")
    values = table.numbers(names)
    # For a model of images, numbers above 1 can only be bytes.
    if (named_pixels or graph.pixels or len(graph.input_shape) == 3) and values.max() > 1:
        values = whole_numbers(table, names, 255) / np.float32(255)
    if not graph.missing and np.isnan(values).any():
        row, column = np.argwhere(np.isnan(values))[0]
        raise ValueError(
            f"{path}: {names[column]!r} in data row {row + 1} is empty, and the model takes no missing values"
        )
    return values.reshape(-1, *graph.input_shape)


def _images(graph: Graph, paths: list[Path]) -> Iterator[np.ndarray]:
    if len(graph.input_shape) != 3 or graph.input_shape[0] not in (1, 3):
        raise ValueError(f"the model takes the shape {graph.input_shape}, which is not a grey or a colour image's")
    channels, height, width = graph.input_shape
    for start in range(0, len(paths), IMAGES_AT_ONCE):
        pixels = read_images(paths[start : start + IMAGES_AT_ONCE], (height, width), channels)
        yield pixels if graph.pixels else pixels / np.float32(255)
