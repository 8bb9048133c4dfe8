"""Fetching by name, from a small hub that these tests serve themselves."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download
from tokenizers import Tokenizer, models

import burnish as bn

from .tiny import TOKENS, assert_close, build, edit_config, outputs

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, owner, name, _, revision, file = self.path.split("/", 5)
        self.server.requests.append((self.command, file))
        repository, content = self.server.root / owner / name, b""
        if self.path.startswith("/api/"):
            status, code, content = self.listing()
        elif file in self.server.busy:
            status, code = 429, ""
        elif name == "gated":
            status, code = 403, "GatedRepo"
        elif not repository.is_dir():
            status, code = 404, "RepoNotFound"
        elif revision not in ("main", "v1", COMMIT):
            status, code = 404, "RevisionNotFound"
        elif not (repository / file).is_file():
            status, code = 404, "" if self.server.is_mirror else "EntryNotFound"
        else:
            status, code, content = 200, "", (repository / file).read_bytes()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD

    def listing(self):
        files = sorted((self.server.folder / "additional_chat_templates").glob("*"))
        entry = {"type": "file", "size": 1, "oid": "0"}
        entries = [entry | {"path": f"{file.parent.name}/{file.name}"} for file in files]
        return (200, "", json.dumps(entries).encode()) if files else (404, "EntryNotFound", b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a sharded Llama as `owner/model`, among files that loading has no use for."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.requests, server.is_mirror = tmp_path / "served", [], False
    server.waits, server.busy = [], set()
    server.folder, server.model = server.root / "owner" / "model", build("LlamaForCausalLM")
    server.model.save_pretrained(server.folder, max_shard_size="60KB")
    Tokenizer(models.WordLevel({"?": 0}, unk_token="?")).save(str(server.folder / "tokenizer.json"))
    server.needed = {path.name for path in server.folder.iterdir()}
    for name in ("pytorch_model.bin", "model.onnx", "consolidated.safetensors"):
        (server.folder / name).write_text("unused")

    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    # The client would wait between its attempts to reach a server that has stopped.
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", server.waits.append)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def downloads(hub):
    return {file for method, file in hub.requests if method == "GET"}


@pytest.mark.parametrize("is_mirror", [False, True])
def test_only_what_is_needed_is_fetched_and_then_no_network_is(hub, is_mirror):
    hub.is_mirror, expected = is_mirror, outputs(hub.model, TOKENS)[0]
    assert_close(bn.models.load("owner/model")(TOKENS), expected)
    assert downloads(hub) == hub.needed
    stop(hub)
    model = bn.models.load("owner/model")
    assert_close(model(TOKENS), expected)
    assert model.tokenizer.encode("?") == [0] and not hub.waits
    with pytest.raises(bn.FileError, match=r"owner/other.*not in the cache.*network"):
        bn.models.load("owner/other")


def test_a_tokenizer_is_fetched_though_the_weights_are_cached(hub):
    for file in hub.needed - {"tokenizer.json"}:
        hf_hub_download("owner/model", file)
    assert bn.models.load("owner/model").tokenizer.encode("?") == [0]


@pytest.mark.parametrize("file", ["chat_template.jinja", "generation_config.json", "modules.json"])
def test_a_file_that_cannot_be_fetched_is_not_taken_for_absent(hub, file):
    for cached in hub.needed - {file}:
        hf_hub_download("owner/model", cached)
    hub.busy.add(file)
    with pytest.raises(bn.FileError, match=f"{file}.*429"):
        bn.models.load("owner/model")


def test_offline_mode_takes_what_the_cache_has(hub, monkeypatch):
    for file in hub.needed:
        hf_hub_download("owner/model", file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert bn.models.load("owner/model").tokenizer.encode("?") == [0]


def test_all_that_a_save_writes_back_is_fetched(hub, tmp_path):
    files = {
        "modules.json": '[{"path": ""}, {"path": "1_Pooling", "type": "models.Pooling"}]',
        "1_Pooling/config.json": "{}",
        "chat_template.jinja": "a",
        "additional_chat_templates/tool_use.jinja": "b",
    }
    for name, text in files.items():
        (hub.folder / name).parent.mkdir(exist_ok=True)
        (hub.folder / name).write_text(text)
    bn.models.load("owner/model")
    stop(hub)
    bn.models.save(tmp_path / "saved", bn.models.load("owner/model"))
    assert {name: (tmp_path / "saved" / name).read_text() for name in files} == files


def test_a_modules_weights_are_fetched_in_one_form(hub):
    (hub.folder / "modules.json").write_text('[{"path": "2_Dense", "type": "models.Dense"}]')
    (hub.folder / "2_Dense").mkdir()
    for name in ("model.safetensors", "pytorch_model.bin"):
        (hub.folder / "2_Dense" / name).write_text(name)
    bn.models.load("owner/model")
    assert downloads(hub) - hub.needed == {"modules.json", "2_Dense/model.safetensors"}


def test_an_imagenet_model_of_timm_gets_its_labels_from_another_config(hub):
    sizes = {"layers": [1], "channels": [8]}
    model = bn.models.TimmResNet({"architecture": "resnet18", "model_args": sizes})
    bn.models.save(folder := hub.root / "timm" / "small", model)
    (folder / "tokenizer.json").write_text("unused")
    with pytest.warns(UserWarning, match=r"assign model\.labels.*microsoft/resnet-50"):
        assert bn.models.load("timm/small").labels[7] == "LABEL_7"
    assert downloads(hub) == {"config.json", "model.safetensors"}

    (other := hub.root / "microsoft" / "resnet-50").mkdir(parents=True)
    (other / "config.json").write_text(json.dumps({"id2label": {i: f"n{i}" for i in range(1000)}}))
    assert bn.models.load("timm/small").labels[7] == "n7"
    stop(hub)
    assert bn.models.load("timm/small").labels[7] == "n7" and not hub.waits
    assert bn.models.load(folder).labels[7] == "LABEL_7"


def test_an_unknown_architecture_is_told_what_is_supported(hub):
    edit_config(hub.folder, model_type="detr")
    with pytest.raises(
        bn.FormatError, match=r"one of .*bert, .*clip, .*llama, .*vit.*, got 'detr'"
    ):
        bn.models.load("owner/model")
    assert downloads(hub) == {"config.json"}


def test_an_adapter_brings_the_base_model_that_it_names(hub):
    model = bn.nn.add_lora(bn.models.load("owner/model", revision="v1"), targets="v_proj")
    model.model.layers[0].self_attn.v_proj.lora_b.assign(1)
    bn.models.save_adapter(hub.root / "owner" / "adapter", model)
    assert_close(bn.models.load("owner/adapter")(TOKENS), model(TOKENS))


def test_a_revision_and_a_gguf_file(hub):
    with pytest.raises(bn.FileError, match="no revision 'v2'"):
        bn.models.load("owner/model", revision="v2")
    assert bn.models.load("owner/model", revision="v1").config.layers == 2
    (hub.folder / "small").mkdir()
    (hub.folder / "small" / "q8.gguf").write_bytes(b"GGUF")
    with pytest.raises(bn.FormatError, match=rf"{COMMIT}.small.q8\.gguf"):
        bn.models.load("owner/model/small/q8.gguf")


def test_a_config_is_refused_before_any_weight_is_fetched(hub):
    edit_config(hub.folder, hidden_act="relu")
    with pytest.raises(bn.FormatError, match="hidden_act"):
        bn.models.load("owner/model")
    assert downloads(hub) == {"config.json"}


def test_a_pickle_is_refused_without_being_fetched(hub):
    (hub.folder / "model.safetensors.index.json").unlink()
    with pytest.raises(bn.FormatError, match=r"pytorch_model\.bin is a pickle.*save_pretrained"):
        bn.models.load("owner/model")
    assert "pytorch_model.bin" not in downloads(hub)
    (hub.folder / "pytorch_model.bin").unlink()
    with pytest.raises(bn.FileError, match=r"neither model\.safetensors nor"):
        bn.models.load("owner/model")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/nothing", "no such model"),
        ("owner/gated", "gated"),
        ("owner/model/absent.gguf", r"no absent\.gguf"),
    ],
)
def test_what_the_hub_lacks(hub, name, message):
    with pytest.raises(bn.FileError, match=message):
        bn.models.load(name)


def test_what_can_only_be_a_path_is_not_sent_to_the_hub(hub):
    for name in ("./runs/a", "runs/a/b", "a.gguf", "runs/a.gguf", "a b", Path("owner/model")):
        with pytest.raises(bn.FileError, match="no file or folder"):
            bn.models.load(name)
    assert not hub.requests
