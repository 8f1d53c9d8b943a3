"""A table's columns as a model's input: numbers as they stand, and a 0 or a 1 for each category."""

from collections.abc import Sequence

import numpy as np

from qnets.checks import FEW, Feature
from qnets.readers.cells import is_text, is_value, name_key
from qnets.readers.tables import JOINT, Table

ROWS_THAT_TELL = 2048  # whether a column is text
MOST_CATEGORIES = 256


def find_features(table: Table, columns: Sequence[int], categorical: Sequence[int]) -> list[Feature]:
    """A feature for each column of numbers, and one for each category in the others and in the `categorical` ones."""
    features: list[Feature] = []
    texts = text_columns(table)
    for column in columns:
        name = table.header[column]
        if column not in texts and column not in categorical:
            features.append(name)
            continue
        categories = sorted(set(table.categories(column)) - {""})
        if column not in categorical and len(categories) > np.clip(len(table.rows) / 2, FEW, MOST_CATEGORIES):
            raise ValueError(
                f"{table.path}: {name!r} holds {len(categories)} different texts, such as {categories[0][:40]!r}, so "
                "it looks like names or dates; ignore it, turn it into numbers, or declare it categorical"
            )
        features += [(name, category) for category in categories]
    return features


def text_columns(table: Table) -> set[int]:
    """Those with more text than numbers. In any other, text is a mistake that `Table.numbers` names."""
    rows = table.rows[:: len(table.rows) // ROWS_THAT_TELL + 1]
    columns = enumerate(zip(*(row.split(JOINT) for row in rows), strict=True))
    return {column for column, cells in columns if _is_mostly_text(set(cells))}


def _is_mostly_text(cells: set[str]) -> bool:
    numbers = [cell for cell in cells if is_value(cell) and any(map(str.isdigit, cell))]
    return sum(map(is_text, cells)) > len(numbers)


def columns_of(features: Sequence[Feature]) -> list[str]:
    """The names of the columns that they come from."""
    return list(dict.fromkeys(feature if isinstance(feature, str) else feature[0] for feature in features))


def encoded(table: Table, features: Sequence[Feature], takes_missing: bool = True) -> np.ndarray:
    """Float32 (rows, features). A missing number is NaN; a missing or unknown category is 0 in all of its column's."""
    names = columns_of(features)
    columns = dict(zip(names, table.find(names), strict=True))
    values = np.empty((len(table.rows), len(features)), np.float32)
    if numeric := {place: columns[name] for place, name in enumerate(features) if isinstance(name, str)}:
        values[:, list(numeric)] = table.numbers(list(numeric.values()), takes_missing)
    pairs = {place: pair for place, pair in enumerate(features) if not isinstance(pair, str)}
    for name in columns_of(list(pairs.values())):
        places = {category: place for place, (column, category) in pairs.items() if column == name}
        cells = _respelled(table.categories(columns[name]), list(places))
        for category, place in places.items():
            values[:, place] = cells == category
    return values


def _respelled(cells: list[str], categories: list[str]) -> np.ndarray:
    """A cell that is written like just one of the categories is that one: a spreadsheet saves True as TRUE."""
    spellings = {cell: cell for cell in cells}
    keys = list(map(name_key, categories))
    for cell in spellings:
        if cell and keys.count(key := name_key(cell)) == 1:
            spellings[cell] = categories[keys.index(key)]
    return np.array([spellings[cell] for cell in cells], object)
