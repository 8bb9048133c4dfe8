"""A folder whose files belong together, so that they are replaced all at once or not at all.

A save writes its files under `.burnish-save/new`, and then a journal of their names and of the
names that they replace. It moves the old files to `.burnish-save/old`, moves the new ones in, and
deletes the journal. While a journal exists, a reader sees the old files wherever they lie, and the
next save begins by putting them back.
"""

import contextlib
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from burnish._errors import FileError, FormatError
from burnish._io._files import unreadable
from burnish._io._folder_lock import folder_lock

_T = TypeVar("_T")
# A file's bytes, or a function that writes it to the path that it is given.
Content = bytes | Callable[[str], None]

_WORK = ".burnish-save"
_JOURNAL, _OLD, _NEW = (f"{_WORK}/{name}" for name in ("journal.json", "old", "new"))


class Folder:
    """Reads files by their names, which have `/` between their parts."""

    def __init__(self, op: str, root: str | os.PathLike[str]) -> None:
        self.op, self.root = op, Path(root)
        self._old, self._new = _read_journal(op, self.root)
        self._seen: dict[str, tuple[int, int] | None] = {}

    def find(self, name: str) -> str | None:
        """Return where a file is, or `None` if the folder has none of that name."""
        path, moved = self.root / name, self.root / _OLD / name
        if name in self._old and os.path.lexists(moved):
            # A relative link points from where it was.
            path = path.parent / moved.readlink() if moved.is_symlink() else moved
        self._seen.setdefault(name, None)
        if not os.path.lexists(path) or (name in self._new and name not in self._old):
            return None
        try:
            status = path.stat()
        except OSError as error:
            raise unreadable(self.op, str(path), error) from error
        self._seen[name] = self._seen[name] or (status.st_ino, status.st_mtime_ns)
        return str(path)

    def names(self, pattern: str) -> list[str]:
        """Return the names that match a glob."""
        places = (self.root, self.root / _OLD)
        found = {path.relative_to(at).as_posix() for at in places for path in at.glob(pattern)}
        return sorted(filter(self.find, found))

    def read(self, names: Iterable[str]) -> dict[str, bytes]:
        """Return the content of each of the files that is there."""
        paths = {name: self.find(name) for name in names}
        return {name: _read(self.op, Path(path)) for name, path in paths.items() if path}

    def json(self, name: str, kind: type[_T]) -> _T:
        """Return the dict or list in a JSON file, which is empty if the file is not there."""
        data = self.read([name]).get(name)
        return kind() if data is None else parse_json(self.op, self.root / name, data, kind)

    def check_unchanged(self) -> None:
        """Raise if a save has replaced the files since they were found, which may mix two sets."""
        now = Folder(self.op, self.root)
        for name in self._seen:
            now.find(name)
        if now._seen != self._seen:
            reason = f"{self.root} was written to while it was read; try again"
            raise FileError(self.op, reason, {"path": str(self.root)})


def parse_json(op: str, path: Path, data: bytes, kind: type[_T]) -> _T:
    """Return the dict or list in the bytes of the file `path`."""
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(op, path, f"it is not JSON: {error}") from error
    if not isinstance(content, kind):
        expected = "object" if kind is dict else "array"
        raise damaged(op, path, f"expected a JSON {expected}, got a {type(content).__name__}")
    return content


def json_bytes(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def damaged(op: str, path: Path, why: object) -> FormatError:
    reason = f"{path} is damaged: {why}; correct it, or fetch it again"
    return FormatError(op, reason, {"path": str(path)})


def is_inside(name: object) -> bool:
    """Tell whether a name that a file gives stays inside its folder, on any system."""
    return isinstance(name, str) and all(
        re.fullmatch(r"[^\\:\0]+", part) and part != ".." for part in name.split("/")
    )


def replace_files(
    op: str,
    root: str | os.PathLike[str],
    files: Mapping[str, Content],
    superseded: Callable[[Folder], Iterable[str]],
) -> None:
    """Write `files`, and remove those that `superseded` names in the folder as it was.

    No file is changed in place, so a model that maps one is unharmed. The first of `files` leaves
    first and arrives last: a reader that knows no journal finds a whole set, or not that file.
    """
    root = Path(root)
    try:
        with _working_in(op, root):
            new = list(files)
            names = dict.fromkeys([*new, *superseded(Folder(op, root))])
            old = [name for name in names if os.path.lexists(root / name)]
            for name, content in files.items():
                _stage(root / _NEW / name, content, root / name)
            _stage(root / _WORK / "plan", json_bytes({"old": old, "new": new}), root / _JOURNAL)
            os.replace(root / _WORK / "plan", root / _JOURNAL)
            for name in old:
                _move(root / name, root / _OLD / name)
            for name in reversed(new):
                _move(root / _NEW / name, root / name)
            os.unlink(root / _JOURNAL)
            _prune(root, old)
    except OSError as error:
        if isinstance(error, FileError):
            raise
        details = {"path": str(root), "errno": error.errno}
        raise FileError(op, f"cannot write {root}: {error.strerror}", details) from error


def _read(op: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise unreadable(op, str(path), error) from error


def _read_journal(op: str, root: Path) -> tuple[list[str], list[str]]:
    """Return the old and the new names of a save that has not finished."""
    if not os.path.exists(path := root / _JOURNAL):
        return [], []
    journal = parse_json(op, path, _read(op, path), dict)
    old, new = journal.get("old"), journal.get("new")
    if not (isinstance(old, list) and isinstance(new, list) and all(map(is_inside, old + new))):
        raise damaged(op, path, "expected the old and the new names of files in its folder")
    return old, new


@contextlib.contextmanager
def _working_in(op: str, root: Path) -> Iterator[None]:
    """Give one save at a time an empty work folder, and undo what any save leaves unfinished."""
    with _locked(work := root / _WORK):
        _undo(op, root)
        try:
            yield
        finally:
            _undo(op, root)
            with contextlib.suppress(OSError):
                work.rmdir()


@contextlib.contextmanager
def _locked(work: Path) -> Iterator[None]:
    """Make the folder `work`, and wait until no other thread or process holds it."""
    work.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(FileExistsError):
                work.mkdir()
            # The save that holds the folder removes it as it ends, and another may make it anew.
            try:
                before = work.lstat()
                if not stat.S_ISDIR(before.st_mode):
                    raise OSError(None, f"expected {work} to be a folder; remove it")
                stack.enter_context(folder_lock(work))
                is_held = os.path.samestat(before, work.lstat())
            except (BlockingIOError, FileNotFoundError):
                is_held = False
            if is_held:
                yield
                return
        time.sleep(0.02)


def _undo(op: str, root: Path) -> None:
    """Put back the files of a journal, if there is one, and empty the work folder."""
    old, new = _read_journal(op, root)
    for name in set(new) - set(old):
        (root / name).unlink(missing_ok=True)
    for name in reversed(old):
        if os.path.lexists(root / _OLD / name):
            _move(root / _OLD / name, root / name)
    _prune(root, new)
    (root / _JOURNAL).unlink(missing_ok=True)
    (root / _WORK / "plan").unlink(missing_ok=True)
    for place in (_OLD, _NEW):
        shutil.rmtree(root / place, ignore_errors=True)


def _stage(path: Path, content: Content, replaced: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else b"")
    mode = (replaced if replaced.is_file() else path).stat().st_mode
    if not isinstance(content, bytes):
        content(str(path))
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    path.chmod(mode)


def _move(source: Path, target: Path) -> None:
    if source.is_dir():
        raise OSError(None, f"expected a file, but {source} is a folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, target)


def _prune(root: Path, names: Iterable[str]) -> None:
    """Remove the subfolders of these files, if they are empty."""
    for name in names:
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):
                (root / parent).rmdir()
