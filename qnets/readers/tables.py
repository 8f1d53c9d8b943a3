"""CSV files of numbers."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from qnets.files import StrPath, replacing

EMPTY_CELLS = ["", "?", "NA", "N/A", "n/a", "NULL", "null", "#N/A", "#DIV/0!", "#NUM!", "#VALUE!"]
# The guess at the rest is slow, so it sees few rows.
DIALECT: dict[str, Any] = {"quotechar": '"', "comment": "", "na_values": EMPTY_CELLS, "sample_size": 256}
NUMBERED_COLUMNS = re.compile(r"\W?0\W1\W2\W3(?![.\d])")  # pandas' header for columns that have no names
DECIMAL_COMMA = re.compile(r"(?:^|;)-?\d+,(?:\d\d?|\d{4,})(?:;|$)")  # three digits could be thousands
NUMBERS = re.compile(r"[-+]?[.\d][-+.\deE]*[,;\t]")


@dataclass(frozen=True)
class Table:
    """A file's columns by lower-case name. Empty cells are masked."""

    path: StrPath
    columns: dict[str, np.ma.MaskedArray]

    def numbers(self, names: list[str]) -> np.ndarray:
        """These columns as float32 (rows, columns), with NaN for an empty cell."""
        if missing := [name for name in names if name not in self.columns]:
            found = ", ".join(repr(name[:30]) for name in list(self.columns)[:4])
            raise ValueError(f"{self.path} has no column {missing[0]!r}; its {len(self.columns)} columns begin {found}")
        return np.array([self._floats(name) for name in names]).T

    def _floats(self, name: str) -> np.ndarray:
        column = self.columns[name]
        values = np.full(len(column), np.nan, np.float32)
        try:
            values[~np.ma.getmaskarray(column)] = column.compressed()
        except ValueError as error:
            raise ValueError(f"{self.path}: column {name!r} must hold numbers ({error})") from error
        return values


def read_table(path: StrPath, keep_empty_rows: bool = False) -> Table:
    """Reads a UTF-8 CSV file. DuckDB works out the delimiter, and any title rows above the header."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    read = _parse(path)
    names, columns = list(read), [np.ma.asarray(column) for column in read.values()]
    empty = np.array([np.ma.getmaskarray(column) for column in columns])
    filled = np.asarray(~empty.all(0) | keep_empty_rows)
    if filled.any() and all(column.dtype == object for column in columns):
        # A spreadsheet pads its title to the table's width, and it passes for the header: the true one is further down.
        header = np.argmin(empty.sum(0))
        if all(str(column[header]).strip()[:1].isalpha() for column in columns):
            names, filled[: header + 1] = [column[header] for column in columns], False
    if not filled.any():
        raise ValueError(f"{path} has no rows of data")
    return Table(path, {name.strip().lower(): column[filled] for name, column in zip(names, columns, strict=True)})


def _parse(path: StrPath) -> dict[str, Any]:
    import duckdb

    try:
        # Mixed line ends and lines of spaces would mislead DuckDB's guess, so it gets a tidy copy.
        with Path(path).open(encoding="utf-8-sig") as source:
            lines = [line for line in source if line.strip(" \n")] or [""]
        is_numbered = bool(NUMBERED_COLUMNS.match(lines[0]))
        decimal = "," if ";" in lines[-1] and any(map(DECIMAL_COMMA.search, lines[:256])) else "."
        with TemporaryDirectory() as folder, duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            with replacing(tidy := Path(folder, "table.csv")) as file:
                file.writelines(map(str.encode, lines))
            parse = functools.partial(
                database.read_csv, str(tidy), header=is_numbered or None, decimal=decimal, **DIALECT
            )
            try:  # with no integer type, a 2.5 far down a column cannot be rounded to fit
                read = parse(auto_type_candidates=["DOUBLE", "VARCHAR"]).fetchnumpy()
            except duckdb.ConversionException:  # text far down a column, which may be one to ignore
                read = parse(all_varchar=True).fetchnumpy()
    except (duckdb.Error, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {path} as UTF-8 CSV: {' '.join(str(error).split())[:300]}") from error
    is_first_dropped = len(next(iter(read.values()))) < len(lines)
    if is_first_dropped and NUMBERS.match(lines[0]) and not is_numbered:
        raise ValueError(f"{path} begins with numbers, and not with names, but its rows differ in length or in kind")
    if len(read) == 1 and re.search("[,;\t]", "".join(lines[:2])):
        raise ValueError(f"the rows of {path} differ in their number of cells")
    return read


def whole_numbers(table: Table, names: list[str], largest: int) -> np.ndarray:
    """These columns as bytes (rows, columns); each cell must be a whole number from 0 to `largest`."""
    values = table.numbers(names)
    wrong = values != values.round().clip(0, largest)
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        found = "is empty" if np.isnan(values[row, column]) else f"holds {values[row, column]:g}"
        raise ValueError(
            f"{table.path}: {names[column]!r} in data row {row + 1} {found}; expected an integer from 0 to {largest}"
        )
    return values.astype(np.uint8, order="C")
