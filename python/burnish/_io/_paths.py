"""Paths that a long job writes to later, so they are fixed and checked at its start."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish._errors import FileError
from burnish._io._files import file_name

PathLike = str | os.PathLike[str]


@contextmanager
def writing(op: str, path: Path) -> Iterator[None]:
    """Turn the operating system's errors into `FileError`."""
    try:
        yield
    except OSError as error:
        details = {"path": str(path), "errno": error.errno}
        raise FileError(op, f"cannot write {path}: {error.strerror}", details) from error


def as_path(op: str, name: str, value: object) -> Path:
    """Return an absolute path, so that a later change of directory does not move the file."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{op}: {name} must be a path, got {type(value).__name__}")
    return Path(file_name(op, value)).expanduser().absolute()


def prepare(op: str, path: Path) -> None:
    """Make the folder of `path`, and find out now, not after an epoch, if it cannot be written."""
    # It imports the compression libraries, which would slow `import burnish`.
    import tempfile

    if os.path.isdir(path):
        raise FileError(op, f"expected a file, but {path} is a folder", {"path": str(path)})
    if os.path.isfile(path.parent):
        reason = f"expected a folder, but {path.parent} is a file"
        raise FileError(op, reason, {"path": str(path.parent)})
    with writing(op, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
