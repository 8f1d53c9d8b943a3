"""Writing a file without risk to the one that it replaces."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """Yields a new file that takes the place of `path` only once it is whole and on the disk."""
    with _draft_of(path) as (draft, target):
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)


def check_writable(path: StrPath) -> None:
    """Raises now what `replacing` would raise at the end of a long job. It leaves nothing behind."""
    with _draft_of(path) as (draft, _):
        draft.write_bytes(bytes(4096))


def is_same_file(first: StrPath, second: StrPath) -> bool:
    return Path(first).exists() and Path(second).exists() and Path(first).samefile(second)


@contextmanager
def _draft_of(path: StrPath) -> Iterator[tuple[Path, Path]]:
    """A free name beside the file that `path` leads to, and that file. Errors name `path`."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".qnets-{secrets.token_hex(6)}.tmp")
    try:
        if os.path.lexists(target) and not (target.is_file() and os.access(target, os.W_OK)):
            raise OSError(errno.EACCES, "it is read-only, or is not a regular file")
        yield draft, target
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if draft.exists():
            draft.unlink()
