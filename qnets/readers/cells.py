"""What one cell of a CSV file holds: a number, a mark for a missing one, or text."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator

MISSING = {
    *("?", "-", "--", "–", "—", ".", "\\N", "NA", "na", "N/A", "n/a", "<NA>", "NaN", "NAN", "nan", "-nan"),
    *("NULL", "Null", "null", "None", "NONE", "none", "nil", "missing", "Missing", "MISSING", "unknown", "Unknown"),
    *("#N/A", "#DIV/0!", "#NUM!", "#VALUE!", "#REF!", "#NAME?", "#NULL!"),  # Excel's errors
}
WORDS = {"none", "nil", "missing", "unknown"}  # among categories, these marks may be meant as they stand
SPACERS = " '\u2019\u00a0\u202f"  # between thousands, with either decimal mark
GROUPERS = {".": "," + SPACERS, ",": "." + SPACERS}  # by decimal mark


def _pattern(decimal: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}([{GROUPERS[decimal]}])\d{{3}}(\1\d{{3}})*"
    digits = rf"(?:{grouped}|\d+)([{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[-+−]?(?:(?:{digits})([eE][-+]?\d+)?|(?i:inf|infinity))")


NUMBERS = {decimal: _pattern(decimal) for decimal in GROUPERS}
AS_PYTHON = {decimal: str.maketrans(decimal + "−", ".-", groupers) for decimal, groupers in GROUPERS.items()}


def decimal_marks(cell: str) -> str:
    """Those with which the cell is a number: "." for 0.5, "," for 3,87, both for 7 or 4.499, and none for text."""
    return "".join(decimal for decimal, pattern in NUMBERS.items() if pattern.fullmatch(cell.strip()))


def telling_marks(cells: Iterable[str]) -> Iterator[str]:
    """The decimal mark of each number that can have only one."""
    return (marks for cell in cells if not cell.isdigit() and len(marks := decimal_marks(cell)) == 1)


def is_value(cell: str) -> bool:
    """Whether it is a number, or the mark of a missing one."""
    return cell.strip() in MISSING or bool(decimal_marks(cell))


def is_text(cell: str) -> bool:
    return bool(cell.strip()) and not is_value(cell)


def number(cell: str, decimal: str) -> float | None:
    """Its value with this decimal mark: NaN if it is empty or missing, and None if it is no number."""
    if not (cell := cell.strip()) or cell in MISSING:
        return math.nan
    if cell.lower() in ("false", "true"):
        return float(cell.lower() == "true")
    return float(cell.translate(AS_PYTHON[decimal])) if NUMBERS[decimal].fullmatch(cell) else None


def category(cell: str) -> str:
    """Its text, or "" if it is missing. The code 7.0 is 7, as pandas writes it so in a column with gaps."""
    cell = cell.strip()
    return "" if cell in MISSING and cell.lower() not in WORDS else re.sub(r"^(-?\d+)\.0+$", r"\1", cell)


def name_key(name: str) -> str:
    """The same for a column's name however people write it: "Petal Width" is "petal_width"."""
    return re.sub(r"[\s_\u200b\ufeff]", "", unicodedata.normalize("NFKC", name).casefold())
