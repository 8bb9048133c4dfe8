"""What the readers and writers of files share."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from burnish._errors import FileError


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
