"""Finding a model on disk, or fetching from the Hugging Face hub just the files that it needs."""

import os
import re

from burnish._errors import ArgumentError, FileError
from burnish._extras import import_extra
from burnish.models import _folder
from burnish.models._folder import CONFIG, GENERATION, INDEX, PICKLES, WEIGHTS
from burnish.models._tokenizer import import_tokenizers

_OP = "load"
_PART = r"\w[\w.-]*"
# A repository, and perhaps a GGUF file in it.
_NAME = re.compile(
    rf"((?:{_PART}/)?{_PART})(?<!\.gguf)|({_PART}/{_PART})/((?:{_PART}/)*[^/]+\.gguf)"
)
_OPTIONAL = (
    GENERATION,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def locate(name: str, revision: str | None, *, may_download: bool) -> str:
    """Return the folder or file that `name` stands for. A path on disk comes first."""
    if not isinstance(revision, str | None):
        raise TypeError(f"{_OP}: revision must be a str, got {type(revision).__name__}")
    if os.path.exists(path := os.path.expanduser(name)):
        if revision is not None:
            reason = f"revision applies to a name on the hub, but {name} is on disk; leave it out"
            raise ArgumentError(_OP, reason, {"revision": revision})
        return path
    if not (may_download and (match := _NAME.fullmatch(name))):
        remedy = "a name on the hub is a str such as 'owner/model' or 'owner/model/file.gguf'"
        raise FileError(_OP, f"there is no file or folder {name}; {remedy}", {"path": name})
    repository = _Repository(match[1] or match[2], revision)
    return repository.require(match[3]) if match[3] else _fetch_folder(repository)


class _Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self.hub = import_extra(_OP, "huggingface_hub", "models")
        self.errors = import_extra(_OP, "huggingface_hub.errors", "models")
        self.name, self.revision = name, revision

    def fetch(self, file: str) -> str | None:
        """Return where the cache has a file, or `None` if the repository lacks it."""
        try:
            return str(self.hub.hf_hub_download(self.name, file, revision=self.revision))
        except self.errors.LocalEntryNotFoundError as error:
            # A mirror may say that a file is absent by the status alone.
            if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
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

    def is_known(self, file: str) -> bool:
        """Tell whether the cache has a file, or has noted that the repository lacks it."""
        return self.hub.try_to_load_from_cache(self.name, file, revision=self.revision) is not None

    def offers(self, file: str) -> bool:
        """Tell whether the hub can be reached and has a file. Unlike `fetch`, it tries once."""
        try:
            url = self.hub.hf_hub_url(self.name, file, revision=self.revision)
            self.hub.get_hf_file_metadata(url)
        except Exception:  # As in `fetch`.
            return False
        return True

    def error(self, why: str) -> FileError:
        reason = f"{self.name} is not on disk, and cannot be had from the Hugging Face hub: {why}"
        return FileError(_OP, reason, {"name": self.name})


def _fetch_folder(repository: _Repository) -> str:
    remedy = f"check the name, or for a GGUF file write '{repository.name}/FILE.gguf'"
    folder = os.path.dirname(repository.require(CONFIG, remedy))
    # Before the weights, so that a model that cannot be built costs no large download.
    has_text = _folder.read_config(folder)["model_type"] != "resnet"
    # The folder is named for its commit. Asking for that keeps the files of one revision together,
    # and lets the cache answer by itself.
    repository.revision = os.path.basename(folder)
    cached = [file for file in (WEIGHTS, INDEX) if os.path.exists(os.path.join(folder, file))]
    if has_text:
        import_tokenizers(_OP)
        for file in _OPTIONAL:
            # A cached model loads without a network, and then these are left as they are.
            if not repository.is_known(file) and (not cached or repository.offers(file)):
                repository.fetch(file)
    for file in cached or (WEIGHTS, INDEX):
        if path := repository.fetch(file):
            for shard in _folder.shards(path) if file == INDEX else ():
                repository.require(shard, "choose another revision")
            return folder
    for file in filter(repository.offers, PICKLES):
        raise _folder.pickle_error(f"{repository.name}/{file}")
    raise repository.error(f"it has neither {WEIGHTS} nor {INDEX}; {remedy}")
