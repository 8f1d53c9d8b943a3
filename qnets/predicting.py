"""Running a packed model on users' files, for `qnets predict`."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qnets.engine import PackedModel
from qnets.graph import Graph
from qnets.readers import (
    Table,
    columns_of,
    encoded,
    image_paths,
    is_value,
    name_key,
    read_images,
    read_table,
    whole_numbers,
)

IMAGES_AT_ONCE = 256


def predictions_csv(packed: PackedModel, inputs: Sequence[Path], ignored: Sequence[str] = ()) -> str:
    """CSV with the columns row (from 1) or file, then those of the model's task."""
    graph = packed.graph
    output = graph.values[-1]
    if graph.input_parts or graph.output_parts:
        raise ValueError("this model has several inputs or outputs; call it from Python, with qnets.load")
    if output.positions > 1:
        raise ValueError(f"expected a model with one row of outputs, but its output's shape is {output.shape}")
    if missing := [path for path in inputs if not path.exists()]:
        raise FileNotFoundError(f"there is no file {missing[0]}")
    if any(path.suffix.lower() in (".csv", ".tsv", ".txt") for path in inputs):
        if len(inputs) > 1:
            raise ValueError("give one CSV file, or images, and not a mixture")
        table = read_table(inputs[0], columns_of(graph.features) or ["label", *ignored], graph.missing)
        outputs = packed(_rows(graph, table, ignored))
        key, sources = "row", list(map(str, table.row_numbers))
    else:
        if not (paths := input_files(inputs)):
            raise ValueError(f"found no images in {inputs[0]}")
        outputs = np.concatenate([packed(batch) for batch in _images(graph, paths)])
        key, sources = "file", [_inert(str(path)) for path in paths]
    header, answers = _answers(graph, outputs.reshape(len(outputs), -1))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([key, *header])
    writer.writerows((source, *answer) for source, answer in zip(sources, answers, strict=True))
    return text.getvalue()


def input_files(inputs: Sequence[Path]) -> list[Path]:
    """The paths, with each folder replaced by its images."""
    return [found for path in inputs for found in (image_paths(path) if path.is_dir() else [path])]


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _answers(graph: Graph, outputs: np.ndarray) -> tuple[list[str], Any]:
    """The columns' names, and each row's cells. A model that records no task is a classifier."""
    names, count = [_inert(name) for name in graph.classes], outputs.shape[1]
    is_yes = (outputs > graph.decision_boundary).astype(int)
    match graph.task:
        case "regression" | "custom":
            return ["value"] if count == 1 else names or [f"value{index}" for index in range(count)], outputs
        case "labels" if count > 1:
            return names or [f"label{index}" for index in range(count)], is_yes
        case "" | "classes" | "tokens" | "labels":
            labels = outputs.argmax(1) if count > 1 else is_yes[:, 0]
            return ["label", "class"], [(label, names[label] if names else label) for label in labels.tolist()]
    raise NotImplementedError(graph.task)


def _rows(graph: Graph, table: Table, ignored: Sequence[str]) -> np.ndarray:
    """The model's input for each row of the table."""
    names = columns_of(graph.features)
    if needed := [name for name in names if name_key(name) in map(name_key, ignored)]:
        raise ValueError(f"cannot ignore {needed[0]!r}, which is one of the model's features")
    if not all(isinstance(feature, str) for feature in graph.features):
        return encoded(table, graph.features, graph.missing).reshape(-1, *graph.input_shape)
    columns = _columns(graph, table, names, ignored)
    values = table.numbers(columns, graph.missing)
    if (values > 1).any() and _are_bytes(graph, table, columns, values):
        values = whole_numbers(table, columns, 255, values) / np.float32(255)
    return values.reshape(-1, *graph.input_shape)


def _columns(graph: Graph, table: Table, features: list[str], ignored: Sequence[str]) -> list[int]:
    """Those named as the model's features, or else pixel0, pixel1, …, or else all in order but for "label"."""
    size, skipped = math.prod(graph.input_shape), set(map(name_key, ignored))
    # Where names are numbers, a header that lacks some would pass for data.
    if features and (table.header or any(map(is_value, features))):
        return table.find(features)
    pixel_names, keys = [f"pixel{index}" for index in range(size)], set(map(name_key, table.header)) - skipped
    if keys.issuperset(pixel_names) and f"pixel{size}" not in keys:
        return table.find(pixel_names)
    if table.header and not table.header[0]:  # the row names that pandas and R write
        skipped.add(table.name(0))
    columns = [column for column in range(table.width) if name_key(table.name(column)) not in {"label", *skipped}]
    # Spare separators make blank columns. With no header, one that the model needs is a missing feature.
    while columns and (table.header or len(columns) > size) and table.is_blank(columns[-1]):
        columns.pop()
    if len(columns) != size:
        hint = "drop others with --ignore" if len(columns) > size else "does each row have them all?"
        names = "" if table.header else " (with no header, they are called column0, column1, …)"
        raise ValueError(f"{table.path} has {len(columns)} feature columns and the model takes {size}; {hint}{names}")
    return columns


def _are_bytes(graph: Graph, table: Table, columns: list[int], values: np.ndarray) -> bool:
    """Whether these numbers, of which some are above 1, are pixels that the model takes divided by 255."""
    is_named = all(re.fullmatch(r"pixel\d+", name_key(table.name(column))) for column in columns)
    if graph.pixels or not (is_named or len(graph.input_shape) == 3):
        return graph.pixels
    if _white(graph) == 1 and (graph.example_range or is_named):
        return True
    # Bytes far above anything in the example would have needed a scaling that the model does not record.
    if values.max() > 8 * max(graph.example_range, default=0) and (values == values.round().clip(0, 255)).all():
        raise ValueError(f"{table.path} may hold bytes, but {_unknown_scale(graph)}")
    return False


def _white(graph: Graph) -> int | None:
    """The number that stands for a white pixel, by the example's range: 1, 255, or None if it is neither."""
    low, high = graph.example_range or (0, 1)
    if -0.1 <= low <= high <= 1.1:  # resampling overshoots a little
        return 1
    return 255 if low >= 0 and 128 <= high <= 255 else None


def _unknown_scale(graph: Graph) -> str:
    cause = "the model does not record the range of its example"
    if graph.example_range:
        cause = "the model was frozen on numbers from {:.3g} to {:.3g}".format(*graph.example_range)
    return f"{cause}, so the pixels' scaling is unknown; freeze it on real images in [0, 1], with any Normalize inside"


def _images(graph: Graph, paths: list[Path]) -> Iterator[np.ndarray]:
    if len(graph.input_shape) != 3 or graph.input_shape[0] not in (1, 3):
        raise ValueError(f"the model takes the shape {graph.input_shape}, which is not a grey or a colour image's")
    if not graph.pixels and _white(graph) is None:
        raise ValueError(_unknown_scale(graph))
    channels, height, width = graph.input_shape
    for start in range(0, len(paths), IMAGES_AT_ONCE):
        pixels = read_images(paths[start : start + IMAGES_AT_ONCE], (height, width), channels)
        yield pixels if graph.pixels else pixels / np.float32(255 if _white(graph) == 1 else 1)
