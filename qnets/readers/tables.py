"""CSV files of numbers."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from qnets.files import StrPath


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
    """Reads a UTF-8 CSV file. DuckDB works out the delimiter, the quoting, and any title rows above the header."""
    import duckdb

    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with TemporaryDirectory() as folder, duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            tidy = Path(folder, "table.csv")  # mixed line ends and lines of spaces would mislead DuckDB's guess
            with Path(path).open(encoding="utf-8-sig") as source, tidy.open("w", encoding="utf-8") as target:
                target.writelines(line for line in source if not line.isspace())
            # The guess is slow, so it sees few rows. With no integer type, a later 2.5 cannot be rounded to fit.
            read = database.read_csv(
                str(tidy), sample_size=256, auto_type_candidates=["DOUBLE", "VARCHAR"]
            ).fetchnumpy()
    except (duckdb.Error, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {path} as UTF-8 CSV: {' '.join(str(error).split())[:300]}") from error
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
