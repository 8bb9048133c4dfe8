"""Finding a model on disk, or fetching from the Hugging Face hub just the files that it needs."""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, NoReturn

from burnish._base._extras import import_extra
from burnish._errors import ArgumentError, FileError
from burnish.models import _checkpoint, _layout
from burnish.models._config import Config
from burnish.models._family import family_of
from burnish.models._folder import Folder
from burnish.models._layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX, PICKLES, WEIGHTS
from burnish.models._tokenizer import import_tokenizers

_PART = r"\w[\w.-]*"
# A repository, and perhaps a GGUF file in it.
_NAME = re.compile(
    rf"((?:{_PART}/)?{_PART})(?<!\.gguf)|({_PART}/{_PART})/((?:{_PART}/)*[^/]+\.gguf)"
)


class Source(NamedTuple):
    """A folder or a file, with the name and the revision by which to find it again."""

    path: str
    name: str
    revision: str | None
    is_download: bool = False


def locate(op: str, name: str, revision: str | None, *, may_download: bool) -> Source:
    """Return the folder or file that `name` stands for. A path on disk comes first."""
    if not isinstance(revision, str | None):
        raise TypeError(f"{op}: revision must be a str, got {type(revision).__name__}")
    if os.path.exists(path := os.path.expanduser(name)):
        if revision is not None:
            reason = f"revision applies to a name on the hub, but {name} is on disk; leave it out"
            raise ArgumentError(op, reason, {"revision": revision})
        return Source(path, os.path.abspath(path), None)
    if not (may_download and (match := _NAME.fullmatch(name))):
        remedy = "a name on the hub is a str such as 'owner/model' or 'owner/model/file.gguf'"
        raise FileError(op, f"there is no file or folder {name}; {remedy}", {"path": name})
    repository = _Repository(op, match[1] or match[2], revision)
    path = repository.require(match[3]) if match[3] else _fetch_folder(repository)
    return Source(path, name, revision, is_download=True)


def labels_of(op: str, name: str) -> list[str]:
    """Return the names of a hub model's classes, for which only its config is fetched."""
    repository = _Repository(op, name, None)
    cached = repository.cached(CONFIG)
    path = Path(cached if isinstance(cached, str) else repository.require(CONFIG))
    return Config(json.dumps(Folder(op, path.parent).json(CONFIG, dict))).labels


class _Repository:
    def __init__(self, op: str, name: str, revision: str | None) -> None:
        self.hub = import_extra(op, "huggingface_hub", "models")
        self.errors = import_extra(op, "huggingface_hub.errors", "models")
        self.op, self.name, self.revision = op, name, revision

    def fetch(self, file: str) -> str | None:
        """Return where the cache has a file, or `None` if the repository lacks it."""
        try:
            return str(self.hub.hf_hub_download(self.name, file, revision=self.revision))
        except self.errors.LocalEntryNotFoundError as error:
            # A mirror may say that a file is absent by the status alone.
            if _is_not_found(error.__cause__):
                return None
            why = f"{file} is not in the cache, and cannot be fetched"
            remedy = "check the name, the network and HF_HUB_OFFLINE"
            raise self.error(f"{why} ({error.__cause__ or 'offline'}); {remedy}") from error
        except self.errors.EntryNotFoundError:
            return None
        except self.errors.GatedRepoError as error:
            raise self.error("it is gated; accept its terms, and run `hf auth login`") from error
        except self.errors.RepositoryNotFoundError as error:
            remedy = "check the name, or run `hf auth login` if it is private"
            raise self.error(f"the hub has no such model; {remedy}") from error
        except self.errors.RevisionNotFoundError as error:
            raise self.error(f"it has no revision {self.revision!r}") from error
        except Exception as error:  # What its HTTP client raises differs between releases.
            raise self.error(f"fetching {file} failed: {error}") from error

    def require(self, file: str, remedy: str = "check the name") -> str:
        if (path := self.fetch(file)) is None:
            raise self.error(f"it has no {file}; {remedy}")
        return path

    def cached(self, file: str) -> object:
        """Return a file's path in the cache, a note that the repository lacks it, or `None`."""
        return self.hub.try_to_load_from_cache(self.name, file, revision=self.revision)

    def offers(self, file: str) -> bool:
        """Tell whether the hub can be reached and has a file, for the sake of a message."""
        try:
            url = self.hub.hf_hub_url(self.name, file, revision=self.revision)
            self.hub.get_hf_file_metadata(url)
        except Exception:  # As in `fetch`.
            return False
        return True

    def listing(self, folder: str) -> list[str]:
        """Return the files in a folder, which the repository may lack."""
        try:
            entries = self.hub.list_repo_tree(self.name, folder, revision=self.revision)
            return [entry.path for entry in entries]
        except Exception as error:  # As in `fetch`.
            if _is_not_found(error):
                return []
            raise self.error(f"listing {folder} failed: {error}") from error

    def error(self, why: str) -> FileError:
        reason = f"{self.name} is not on disk, and cannot be had from the Hugging Face hub: {why}"
        return FileError(self.op, reason, {"name": self.name})


def _is_not_found(error: BaseException | None) -> bool:
    return getattr(getattr(error, "response", None), "status_code", None) == 404


class _Snapshot:
    """The cache's folder for one commit, and the files that a model may or may not have."""

    def __init__(self, repository: _Repository, root: Path) -> None:
        self.repository, self.root = repository, root
        # The folder is named for its commit. Asking for that keeps the files of one revision
        # together, and lets the cache answer by itself.
        repository.revision = root.name
        # The cache notes no absence that a mirror reports, nor any listing. These notes of what
        # has been asked let a model load again without a network.
        self._notes = root.parents[1] / ".no_exist" / root.name / ".burnish"

    def folder(self) -> Folder:
        return Folder(self.repository.op, self.root)

    def has(self, file: str) -> bool:
        """Fetch a file unless the repository lacks it. Not being able to tell raises."""
        is_unknown = self.repository.cached(file) is None and self._may_ask(file)
        if is_unknown and self.repository.fetch(file) is None:
            self._note(file)
        return (self.root / file).exists()

    def fetch(self, files: Iterable[str]) -> None:
        for file in files:
            self.has(file)

    def fetch_tokenizer(self) -> None:
        import_tokenizers(self.repository.op)
        self.fetch(_layout.TOKENIZER_FILES)
        if not self.has(_layout.TOKENIZER):
            self.fetch(_layout.VOCABULARIES)
        if self.has(_layout.TEMPLATE) and self._may_ask(_layout.NAMED_TEMPLATES):
            for file in self.repository.listing(_layout.NAMED_TEMPLATES):
                if file.endswith(".jinja"):
                    self.repository.require(file)
            self._note(_layout.NAMED_TEMPLATES)

    def _may_ask(self, name: str) -> bool:
        return not (self.repository.hub.constants.HF_HUB_OFFLINE or (self._notes / name).exists())

    def _note(self, name: str) -> None:
        # A cache may be read-only.
        with contextlib.suppress(OSError):
            (self._notes / name).parent.mkdir(parents=True, exist_ok=True)
            (self._notes / name).touch()


def _fetch_folder(repository: _Repository) -> str:
    remedy = f"check the name, or for a GGUF file write '{repository.name}/FILE.gguf'"
    first, second = CONFIG, ADAPTER_CONFIG
    # Without a network, only a file that is cached can be asked for.
    if isinstance(repository.cached(second), str):
        first, second = second, first
    if (found := repository.fetch(first) or repository.fetch(second)) is None:
        raise repository.error(f"it has no {CONFIG}; {remedy}")
    snapshot = _Snapshot(repository, Path(found).parent)
    # Before the weights, so that a model that cannot be built costs no large download.
    family = family_of(_checkpoint.read_config(snapshot.folder())) if snapshot.has(CONFIG) else None
    if family is None or family.has_tokenizer:
        snapshot.fetch_tokenizer()
    if snapshot.has(ADAPTER_CONFIG) and not repository.fetch(ADAPTER_WEIGHTS):
        _refuse(repository, [_layout.ADAPTER_PICKLE], f"it has no {ADAPTER_WEIGHTS}")
    if family is None:
        return str(snapshot.root)

    snapshot.fetch(family.settings_files)
    if snapshot.has(_layout.MODULES):
        for file in _layout.sentence_files(snapshot.folder()):
            place, _, name = file.rpartition("/")
            if name not in PICKLES or not snapshot.has(f"{place}/{WEIGHTS}"):
                snapshot.has(file)
    cached = [file for file in (WEIGHTS, INDEX) if (snapshot.root / file).exists()]
    for file in cached or (WEIGHTS, INDEX):
        if repository.fetch(file):
            for shard in _layout.shards(snapshot.folder()) if file == INDEX else ():
                repository.require(shard, "choose another revision")
            return str(snapshot.root)
    _refuse(repository, PICKLES, f"it has neither {WEIGHTS} nor {INDEX}; {remedy}")


def _refuse(repository: _Repository, pickles: Iterable[str], why: str) -> NoReturn:
    for file in filter(repository.offers, pickles):
        raise _checkpoint.pickle_error(f"{repository.name}/{file}")
    raise repository.error(why)
