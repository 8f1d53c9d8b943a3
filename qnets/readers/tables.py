"""The cells of a CSV file or a data frame."""

import csv
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qnets.files import StrPath
from qnets.readers.cells import category, decimal_marks, name_key, number, telling_marks
from qnets.readers.layout import extent, find_delimiter, find_header

FIRST_ROWS = 64  # in which the delimiter and the header are sought
ROWS_AT_ONCE = 1024
JOINT = "\x1f"  # between the cells of a row, which as one string takes a tenth of the memory


@dataclass(frozen=True)
class Table:
    """A file's cells, as text.

    Attributes:
        path: The file.
        delimiter: What parted its cells.
        header: Each column's name, which may be "". It is empty if the file has no header.
        width: The number of columns.
        rows: Each row's cells, with `JOINT` between them.
        row_numbers: Each row's place among the data, from 1. A row of empty cells counts, even if it was left out.
    """

    path: StrPath
    delimiter: str
    header: list[str]
    width: int
    rows: list[str]
    row_numbers: list[int]

    def name(self, column: int) -> str:
        return (self.header and self.header[column]) or f"column{column}"

    def is_blank(self, column: int) -> bool:
        """Whether the column has neither a name nor any content."""
        return not (self.header and self.header[column]) and not any(cell.strip() for cell in self._cells([column]))

    def find(self, names: Sequence[str]) -> list[int]:
        """The columns with these names. Case, spaces and underscores matter only to tell two columns apart."""
        alike = defaultdict(list)
        for column, name in enumerate(self.header):
            alike[name_key(name)].append(column)
        if missing := [name for name in names if name_key(name) not in alike]:
            found = f"its columns are {_listed(self.header)}" if self.header else "it has no header"
            raise ValueError(f"{self.path} has no column {_listed(missing)}; {found}")
        taken: dict[int, str] = {}
        for name in names:
            columns = alike[name_key(name)]
            column, *others = [column for column in columns if self.header[column] == name.strip()] or columns
            if others:
                raise ValueError(f"{self.path} has more than one column {name!r}; rename or remove the others")
            if column in taken:
                raise ValueError(f"{self.path} has only one column for both {taken[column]!r} and {name!r}")
            taken[column] = name
        return list(taken)

    def numbers(self, columns: list[int], takes_missing: bool = True) -> np.ndarray:
        """These columns as float32 (rows, columns), with NaN for an empty cell."""
        decimal = self._decimal_mark(columns)
        values = np.empty((len(self.rows), len(columns)), np.float32)
        with np.errstate(over="ignore"):
            for start in range(0, len(self.rows), ROWS_AT_ONCE):
                values[start : start + ROWS_AT_ONCE] = self._block(start, columns, decimal)
        self.refuse(np.isinf(values), columns, "that is beyond the range of float32")
        if not takes_missing:
            self.refuse(np.isnan(values), columns, "the model takes no missing values")
        return values

    def categories(self, column: int) -> list[str]:
        """A column's text, with "" for a missing cell."""
        return list(map(category, self._cells([column])))

    def refuse(self, wrong: np.ndarray, columns: list[int], reason: str) -> None:
        """Raises an error that names the first cell marked in `wrong` (rows, columns), if there is one."""
        if wrong.any():
            row, place = divmod(int(wrong.argmax()), len(columns))
            raise self._fault(row, columns[place], reason)

    def _fault(self, row: int, column: int, reason: str) -> ValueError:
        cell = self.rows[row].split(JOINT)[column].strip()
        found = f"holds {cell[:40]!r}" if cell else "is empty"
        return ValueError(f"{self.path}: {self.name(column)!r} in data row {self.row_numbers[row]} {found}; {reason}")

    def _cells(self, columns: Sequence[int]) -> Iterator[str]:
        return (cells[column] for row in self.rows for cells in [row.split(JOINT)] for column in columns)

    def _block(self, start: int, columns: list[int], decimal: str) -> np.ndarray | list[list[float | None]]:
        rows = self.rows[start : start + ROWS_AT_ONCE]
        if decimal == "." and all(rows):  # NumPy reads plain numbers many times faster, but passes over empty rows
            with suppress(ValueError):
                return np.loadtxt(rows, delimiter=JOINT, usecols=columns, comments=None, ndmin=2)
        block = [[number(cells[column], decimal) for column in columns] for cells in (r.split(JOINT) for r in rows)]
        for row, values in enumerate(block, start):
            if None in values:
                raise self._fault(row, columns[values.index(None)], f"expected a number, written like 1234{decimal}5")
        return block

    def _decimal_mark(self, columns: list[int]) -> str:
        """That of these columns' first telling number, with which the rest must agree; or else the other columns'."""
        has_commas = any("," in row for row in self.rows)
        if not has_commas and (self.delimiter == "," or not any("." in row for row in self.rows)):
            return "."
        if mark := next(telling_marks(self._cells(columns)), None):
            return mark
        others = set(telling_marks(self._cells(range(self.width))))
        if others == {"."} or (others == {","} and self.delimiter != ","):
            return others.pop()
        doubtful = {",", "."} if others or self.delimiter != "," else {","}
        for index, cell in enumerate(self._cells(columns)):
            if doubtful & set(cell) and decimal_marks(cell):
                row, place = divmod(index, len(columns))
                reason = "that may be thousands or a fraction; drop the thousands' marks, or add a fourth decimal"
                raise self._fault(row, columns[place], reason)
        return "."


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + (f" and {len(names) - 12} more" * (len(names) > 12))


def read_table(path: StrPath, expected: Sequence[str] = (), keep_empty_rows: bool = False) -> Table:
    """Reads a UTF-8 CSV file.

    Args:
        path: The file.
        expected: Names that its header may have, which help to find it.
        keep_empty_rows: Whether a row of empty cells is data.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            lines = list(itertools.dropwhile(str.isspace, file))
        return _parse(path, lines, expected, keep_empty_rows)
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot read {path}: it is not UTF-8; save it as CSV UTF-8 ({error})") from error
    except (csv.Error, ValueError) as error:
        raise ValueError(f"cannot read {path} as CSV: {error}") from error


def frame_table(frame: Any) -> Table:
    """A data frame, as its CSV file would be read."""
    header = [str(name).strip() for name in frame.columns]
    columns = [["" if cell is None else str(cell) for cell in frame[name]] for name in frame.columns]
    rows = [JOINT.join(cell.replace(JOINT, " ") for cell in cells) for cells in zip(*columns, strict=True)]
    if not rows:
        raise ValueError("the data frame has no rows")
    return Table("the data frame", ",", header, len(header), rows, list(range(1, len(rows) + 1)))


def _parse(path: StrPath, lines: list[str], expected: Sequence[str], keep_empty_rows: bool) -> Table:
    while lines and not lines[-1].strip(" \n"):
        lines.pop()
    if any(JOINT in line or "\0" in line for line in lines):
        raise ValueError("it holds control characters; save it as CSV UTF-8")
    delimiter = find_delimiter(lines[:FIRST_ROWS])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    first = list(itertools.islice(reader, FIRST_ROWS))
    header, start = find_header(first, expected)
    # Separators may trail, so a row needs only the cells up to the last name, or the last that is ever filled.
    width = len(header) or max(map(len, first[start:]), default=0)
    least = extent(header) or max(map(extent, first[start:]), default=0)
    # Only in a single column is a blank line a row.
    records = (
        cells for cells in itertools.chain(first[start:], reader) if len(cells) > 1 or extent(cells) or width < 2
    )
    rows, row_numbers = [], []
    for row_number, cells in enumerate(records, 1):
        filled = extent(cells)
        if filled and (len(cells) < least or filled > width):
            counts = f"data row {row_number} has {len(cells)}, and {'the header' if header else 'another'} has {width}"
            raise ValueError(f"its rows differ in their number of cells: {counts}")
        if filled or keep_empty_rows:
            rows.append(JOINT.join(cells[:width]) + JOINT * (width - max(len(cells), 1)))
            row_numbers.append(row_number)
    if not rows:
        raise ValueError("it has no rows of data")
    return Table(path, delimiter, header, width, rows, row_numbers)


def whole_numbers(table: Table, columns: list[int], largest: int, values: np.ndarray | None = None) -> np.ndarray:
    """These columns, or their `values` if already read, as bytes. Each must be a whole number from 0 to `largest`."""
    values = table.numbers(columns) if values is None else values
    table.refuse(values != values.round().clip(0, largest), columns, f"expected an integer from 0 to {largest}")
    return values.astype(np.uint8)
