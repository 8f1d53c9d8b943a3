"""Names, strings and numbers as C text. Whatever a user named stays inert."""

import re
import textwrap

import numpy as np

TYPES = {
    "float32": "float",
    "uint8": "uint8_t",
    "uint32": "uint32_t",
    "int16": "int16_t",
    "int32": "int32_t",
    "int64": "int64_t",
}


def identifier(name: str) -> str:
    word = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")


def comment(text: str) -> str:
    return f"/* {re.sub(r'[^A-Za-z0-9_.,:() -]', '_', text)[:200]} */"


def string(text: str) -> str:
    """Octal escapes leave no way to end the literal or to spell a trigraph."""
    plain = b" abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.,"
    return (
        '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in text.encode(errors="replace")) + '"'
    )


def number(value: float, whole: bool) -> str:
    """Nine digits give back any float32. An infinity becomes the largest float, which compares the same."""
    return str(int(value)) if whole else f"{np.nan_to_num(np.float32(value)):.8e}f"


def array(name: str, values: np.ndarray) -> str:
    flat = values.ravel()
    if values.dtype.kind == "f":
        items = [f"{value:.8e}f" for value in np.nan_to_num(flat).tolist()]
    else:
        items = [f"{value}u" for value in flat.tolist()] if values.dtype == np.uint32 else list(map(str, flat.tolist()))
    each = 24 if values.itemsize == 1 else 6
    lines = ",\n    ".join(", ".join(items[start : start + each]) for start in range(0, len(items), each))
    return f"static const {TYPES[values.dtype.name]} {name}[{len(items)}] = {{\n    {lines}\n}};"


def block(head: str, *body: str) -> str:
    """`head { body }`, indented. Empty parts are left out."""
    return f"{head} {{\n{textwrap.indent(lines(*body), '    ')}\n}}"


def lines(*parts: str) -> str:
    return "\n".join(part for part in parts if part)


def loop(index: str, count: int, *body: str) -> str:
    return block(f"for (int32_t {index} = 0; {index} < {count}; {index}++)", *body)
