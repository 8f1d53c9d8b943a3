"""Finding a CSV file's delimiter, titles and header from its first rows. A row that may be data stays data."""

import csv
import statistics
from collections.abc import Sequence

from qnets.readers.cells import decimal_marks, is_text, is_value, name_key

DELIMITERS = "\t;|,"  # the comma is last, to lose ties, since it may be within numbers
Row = list[str]


def find_delimiter(lines: list[str]) -> str:
    """The one that uncovers the most numbers."""

    def merit(delimiter: str) -> tuple[int, bool]:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        return sum(is_value(cell) for row in rows for cell in row), any(len(row) > 1 for row in rows)

    return max([delimiter for delimiter in DELIMITERS if delimiter in "".join(lines)] or ",", key=merit)


def extent(row: Row) -> int:
    """The number of cells, less any empty ones at the end."""
    return next((index for index in range(len(row), 0, -1) if row[index - 1].strip()), 0)


def find_header(rows: list[Row], expected: Sequence[str]) -> tuple[Row, int]:
    """(names, index of the first row of data). There are no names if the file has no header.

    Args:
        rows: The file's first rows.
        expected: Names that mark a row as the header, even among numbers.
    """
    keys = set(map(name_key, expected))
    width = statistics.median_high([extent(row) for row in rows if any(map(is_value, row))] or [1])
    merits: dict[int, tuple[int, int]] = {}
    for index, row in enumerate(rows):
        known = [cell for cell in row if cell.strip() and name_key(cell) in keys]
        is_known = any(map(is_text, known)) or 0 < len(keys) == len(set(known))
        if is_known or _is_names(row, width) or (not merits and _is_numbering(row, rows[index + 1 :])):
            merits[index] = len(known), _filled(row)
        elif _is_data(row, width):
            break
    if merits:
        best = max(merits, key=merits.__getitem__)
        return [name.strip() for name in rows[best]], best + 1
    # With no header to end the titles, only a row too short to be data can be one.
    return [], next((index for index, row in enumerate(rows) if len(row) >= width or any(map(is_value, row))), 0)


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_data(row: Row, width: int) -> bool:
    """A title such as "Year,2024" has a number too, but it has text and fills little of the table's width."""
    is_sparse_text = any(map(is_text, row)) and _filled(row) <= width / 2
    return any(map(is_value, row)) and len(row) >= width and not is_sparse_text


def _is_names(row: Row, width: int) -> bool:
    """Whether it is text without numbers, and more than a title's one cell."""
    is_wide = _filled(row) > 1 or extent(row) >= width
    return is_wide and sum(map(is_text, row)) > _filled(row) / 2 and not any(map(decimal_marks, row))


def _is_numbering(row: Row, below: list[Row]) -> bool:
    """Whether it is 0,1,2,…, which pandas writes for columns that have no names."""
    numbers = [cell.strip() for cell in row if is_value(cell)]
    if len(numbers) < 2 or numbers != [str(index) for index in range(len(numbers))]:
        return False
    columns = zip(*filter(extent, below), strict=False)
    is_above_fractions = any(all(is_value(cell) and {".", ","} & set(cell) for cell in column) for column in columns)
    has_index = not row[0].strip() and all(other[0].strip() for other in filter(extent, below))
    is_unlike_data = len(numbers) >= 10 or is_above_fractions or has_index
    if is_unlike_data != (len(numbers) >= 4):
        raise ValueError(f"its first row, {','.join(numbers)}, may be data or a header; give the columns names")
    return is_unlike_data
