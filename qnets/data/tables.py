"""Users' own tables: a CSV file or a data frame, with numbers, categories and missing cells."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from qnets.checks import FEW, Feature, feature_names
from qnets.data.batches import Batches
from qnets.readers import Table, columns_of, encoded, find_features, frame_table, name_key, read_table
from qnets.readers.features import text_columns
from qnets.tensors import is_frame

MOST_CLASSES = 1000


def table(
    path: Any,
    target: str,
    *,
    task: Literal["classes", "regression"] | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    batch_size: int = 64,
    seed: int = 0,
) -> tuple[Batches, Batches]:
    """(train, test) from a table with a header, with 20% held out. Their `features` name the input's elements.

    A column of numbers gives one element, NaN where it is missing. A column of text gives a 0 or a 1 for each category.

    Args:
        path: A CSV file, or a data frame.
        target: The column to predict.
        task: What a target of numbers stands for, where they leave that in doubt.
        ignore: Columns that are no features, such as an id.
        categorical: Columns whose numbers are codes, such as a postcode.
        batch_size: Rows in a batch.
        seed: Chooses the held-out rows.
    """
    if task not in (None, "classes", "regression"):
        raise ValueError(f'a table\'s task is "classes" or "regression", got {task!r}')
    source = _read(path, [target])
    ignore, categorical = ([names] if isinstance(names, str) else names for names in (ignore, categorical))
    target_column, *ignored = source.find([target, *ignore])
    columns = [column for column in _named_columns(source) if column not in (target_column, *ignored)]
    features = find_features(source, columns, source.find(categorical))
    if not features:
        raise ValueError(f"{source.path} has no column to predict {target!r} from")
    y, classes = _targets(source, target_column, task)
    try:
        x = encoded(source, features)
    except ValueError as error:
        raise ValueError(f"{error}; or else ignore that column, or declare it categorical") from error
    train, test = Batches(x, y, batch_size, shuffle=True, classes=classes).split(seed=seed)
    # A category that only the held-out rows have is as unknown as one that turns up later.
    known = [place for place, name in enumerate(features) if isinstance(name, str) or train.x[:, place].any()]
    for part in train, test:
        part.x, part.features = part.x[:, known], [features[place] for place in known]
    return train, test


def table_rows(path: Any, features: Sequence[Feature]) -> Tensor:
    """The inputs (N, features) in another CSV file or data frame, by name. An unknown category counts as missing."""
    features = feature_names(features)
    return torch.from_numpy(encoded(_read(path, columns_of(features), keep_empty_rows=True), features))


def _read(path: Any, expected: Sequence[str], keep_empty_rows: bool = False) -> Table:
    return frame_table(path) if is_frame(path) else read_table(path, expected, keep_empty_rows)


def _named_columns(source: Table) -> list[int]:
    """A first column with no name holds the row names that pandas and R write."""
    for column, name in enumerate(source.header):
        if column and not name and not source.is_blank(column):
            raise ValueError(f"{source.path}: column {column + 1} has no name; give it one, or remove it")
    return [column for column, name in enumerate(source.header) if name]


def _targets(source: Table, column: int, task: str | None) -> tuple[Any, list[str] | None]:
    """Numbers to regress on, or else text labels and their classes."""
    labels, name = source.categories(column), f"{source.path}: {source.name(column)!r}"
    source.refuse(np.array(labels, object)[:, None] == "", [column], "each row needs a target")
    classes = sorted(set(labels), key=lambda label: (len(label) * label.isdigit(), label))  # 2 comes before 10
    if len(classes) < 2:
        raise ValueError(f"{name} is {classes[0]!r} in every row, so there is nothing to learn")
    is_too_many = len(classes) > np.clip(len(labels) / 5, FEW, MOST_CLASSES)
    if task is None and column in text_columns(source):
        if is_too_many:
            raise ValueError(f"{name} holds {len(classes)} different texts; write plain numbers, or set task 'classes'")
        if len(set(map(name_key, classes))) < len(classes):
            raise ValueError(f"{name} holds {classes}, of which some look alike; merge those, or set task 'classes'")
        task = "classes"
    if task == "classes" or (task is None and len(classes) == 2):
        return labels, classes
    numbers = source.numbers([column], takes_missing=False)[:, 0]
    if task == "regression" or is_too_many or (numbers % 1).any():
        return numbers, None
    if len(classes) <= FEW and classes == list(map(str, range(len(classes)))):
        return labels, classes
    raise ValueError(
        f"{name} holds {len(classes)} different whole numbers, which may be codes or amounts; "
        "set the task to 'classes' or 'regression'"
    )
