"""What the readers and writers of files share."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from typing import BinaryIO

from burnish._errors import FileError


def file_name(op: str, path: str | os.PathLike[str]) -> str:
    """Return `path` as text, which the system must be able to take as a name."""
    text = os.fsdecode(path)
    with contextlib.suppress(UnicodeEncodeError):
        if os.fsencode(text) and "\0" not in text:
            return text
    raise FileError(op, f"{text!r} is not a file name", {"path": text})


def unreadable(op: str, path: str, error: OSError) -> FileError:
    """Return the error for a file that the system would not read."""
    details = {"path": path, "errno": error.errno}
    return FileError(op, f"cannot read {path}: {error.strerror}", details)


@contextlib.contextmanager
def replacing(target: str, old: os.stat_result | None) -> Iterator[BinaryIO]:
    """Give a new file, which takes the place of `target` and the mode of `old` once it is whole.

    A model that is mapped from the old file keeps working, since that file is never changed.
    """
    # A rename is atomic only within one file system, so the new file starts beside the old.
    temporary = os.path.join(os.path.dirname(target), f".burnish-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if old is not None:
                os.chmod(temporary, stat.S_IMODE(old.st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def write_atomically(op: str, path: str, write: Callable[[str], None]) -> None:
    """Have the core `write` a new file by its name, and put that in the place of `path`."""
    try:
        # Writing through a link replaces the file that it points to, as `open` would.
        target = os.path.realpath(path)
        old = os.stat(target) if os.path.exists(target) else None
        if path.endswith(os.sep) or (old is not None and not stat.S_ISREG(old.st_mode)):
            raise FileError(op, f"cannot write {path}: not a regular file", {"path": path})
        with replacing(target, old) as file:
            try:
                write(file.name)
            except FileError as error:
                details = {**error.details, "path": path}
                raise FileError(op, error.reason.replace(file.name, path), details) from None
    except FileError:
        raise
    except OSError as error:
        details = {"path": path, "errno": error.errno}
        raise FileError(op, f"cannot write {path}: {error.strerror}", details) from error
