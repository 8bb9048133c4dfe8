"""What the readers and writers of files share."""

import contextlib
import os
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from burnish._errors import FileError
from burnish._io._folder_lock import folder_lock

_PREFIX, _SUFFIX = ".burnish-", ".tmp"
# A network's file system may not pass locks between hosts, so another's work has to be this idle.
_ABANDONED_SECONDS = 600
# The most names that a save lists, on average. Otherwise filling a folder takes quadratic time.
_NAMES_FOR_EACH_SAVE = 1000
# By folder, how many more saves go without a sweep.
_sweeps_to_skip: dict[str, int] = {}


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
def scratch(folder: str) -> Iterator[str]:
    """Give a temporary folder inside `folder`, after deleting those that killed saves left there.

    A rename is atomic only within one file system, so new files start in there, beside the old.
    """
    # It imports the compression libraries, which would slow `import burnish`.
    import shutil

    _sweep(folder)
    with contextlib.ExitStack() as stack:
        while True:
            path = os.path.join(folder, f"{_host_prefix()}{os.urandom(8).hex()}{_SUFFIX}")
            os.mkdir(path)
            stack.callback(shutil.rmtree, path, ignore_errors=True)
            # Until it is locked, another save's sweep may take it for abandoned.
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                stack.enter_context(folder_lock(path))
                os.stat(path)
                break
        yield path


def _host_prefix() -> str:
    import platform

    return f"{_PREFIX}{zlib.crc32(os.fsencode(platform.node())):08x}-"


def _sweep(folder: str) -> None:
    if skips := _sweeps_to_skip.pop(folder, 0):
        _sweeps_to_skip[folder] = skips - 1
        return
    with contextlib.suppress(OSError):
        names = os.listdir(folder or os.curdir)
        if skips := len(names) // _NAMES_FOR_EACH_SAVE:
            _sweeps_to_skip[folder] = skips
        for name in names:
            if name.startswith(_PREFIX) and name.endswith(_SUFFIX):
                with contextlib.suppress(OSError):
                    _delete_if_abandoned(os.path.join(folder, name))


def _delete_if_abandoned(path: str) -> None:
    import shutil

    if not stat.S_ISDIR((found := os.lstat(path)).st_mode):
        # The C library writes a bare file, and takes no lock.
        if time.time() - found.st_mtime > _ABANDONED_SECONDS:
            os.unlink(path)
        return
    with folder_lock(path) as is_locked:
        inside = (os.lstat(os.path.join(path, name)) for name in os.listdir(path))
        idle = time.time() - max(each.st_mtime for each in (found, *inside))
        is_local = os.path.basename(path).startswith(_host_prefix())
        if (is_locked and is_local) or idle > _ABANDONED_SECONDS:
            shutil.rmtree(path)


@contextlib.contextmanager
def replacing(target: str, old: os.stat_result | None) -> Iterator[BinaryIO]:
    """Give a new file, which takes the place of `target` and the mode of `old` once it is whole.

    A model that is mapped from the old file keeps working, since that file is never changed.
    """
    folder, name = os.path.split(target)
    with scratch(folder) as inside:
        with open(temporary := os.path.join(inside, name), "xb") as file:
            if old is not None:
                os.chmod(temporary, stat.S_IMODE(old.st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)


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
