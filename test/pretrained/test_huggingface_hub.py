"""Hub names, with the real client and a small hub on loopback."""

import hashlib
import json
import os
import re
import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote

import pytest
from huggingface_hub import constants
from support.hugging_face import edit_json, logit_gap, save_random_llama

from torchtrain import UserError
from torchtrain.pretrained.model_source import open_source, tokenizer_of
from torchtrain.runtime.peers import Peers

NAME, COMMIT = "someone/llama", "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as NAME. As with a gated model, `server.refusal` holds for its files, not its listing."""

    def do_GET(self):
        server, path = self.server, unquote(self.path.split("?")[0])
        files = {str(file.relative_to(server.folder)): file.read_bytes() for file in server.folder.rglob("*.*")}
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        server.asked.append(path)
        time.sleep(server.delays.pop() if server.delays and NAME in path else 0)
        if NAME not in path:  # a stranger is not told whether a private model exists
            self.answer(401, message="Invalid username or password.")
        elif path.endswith("/revision/typo"):
            self.answer(404, code="RevisionNotFound", message="Invalid rev id: typo")
        elif "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            self.answer(200, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(info).encode())
        elif server.refusal:
            self.answer(**server.refusal)
        elif name in files:
            self.answer(200, files[name])
        else:
            self.answer(404, code="EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body=b"", code="", message=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for key, value in (headers | {"X-Error-Code": code, "X-Error-Message": message}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.asked, server.delays, server.refusal = tmp_path / "llama", [], [], None
    server.reference = save_random_llama(server.folder, shard_size="50KB")
    address = f"http://127.0.0.1:{server.server_port}"
    server.settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with mock.patch.multiple(constants, **server.settings):
        yield server
    server.shutdown()
    server.server_close()


def weights_asked_for(hub):
    return [path for path in hub.asked if path.endswith((".safetensors", ".bin"))]


def test_a_sharded_model_is_fetched_without_its_other_copies_and_then_needs_no_network(hub):
    (hub.folder / "original").mkdir()
    for name in ("consolidated.safetensors", "pytorch_model.bin", "original/tokenizer.model", "original/config.json"):
        (hub.folder / name).write_bytes(b"the same model in another layout")
    assert logit_gap(NAME, hub.reference) < 1e-4
    assert not [path for path in hub.asked if re.search("consolidated|pytorch_model|original", path)]
    hub.shutdown()
    hub.server_close()
    assert logit_gap(NAME, hub.reference) < 1e-4


def test_the_single_file_is_taken_before_an_earlier_uploads_shards(hub, tmp_path):
    from transformers import AutoModelForCausalLM

    hub.reference.model.norm.weight.data *= 2
    hub.reference.save_pretrained(tmp_path / "newer")
    (tmp_path / "newer/model.safetensors").rename(hub.folder / "model.safetensors")
    assert logit_gap(NAME, AutoModelForCausalLM.from_pretrained(hub.folder)) < 1e-4


def test_a_shard_that_was_never_uploaded_is_named(hub):
    (shard := max(hub.folder.glob("*.safetensors"))).unlink()
    with pytest.raises(UserError, match=f"{NAME} lacks {shard.name}"):
        open_source(NAME)


@pytest.mark.parametrize(
    ("name", "revision"),
    [
        (f"hf://{NAME}@v2", "v2"),
        (f"{NAME}@refs/pr/1", "refs/pr/1"),
        (f"https://huggingface.co/{NAME}/tree/refs%2Fpr%2F1", "refs/pr/1"),
    ],
)
def test_a_revision_is_passed_on(hub, name, revision):
    open_source(name)
    assert f"/api/models/{NAME}/revision/{revision}" in hub.asked


def test_no_weights_are_fetched_for_a_tokenizer_or_for_another_architecture(hub):
    assert (tokenizer_of(NAME) / "tokenizer.json").read_bytes() == (hub.folder / "tokenizer.json").read_bytes()
    edit_json(tokenizer_of(NAME) / "config.json", model_type="gemma")
    with pytest.raises(UserError, match='model_type = "gemma"'):
        open_source(NAME)
    assert not weights_asked_for(hub)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "Access to this model is restricted. Please log in"),
        (403, "GatedRepo", "Access to this model is restricted and you are not in the authorized list"),
        (403, "", "Please enable access to public gated repositories in your fine-grained token settings"),
    ],
)
def test_a_gated_model_gives_the_hubs_reason_and_says_where_to_ask(hub, status, code, message):
    hub.refusal = {"status": status, "code": code, "message": message}
    with pytest.raises(UserError, match=f"{status}: {message}.*access at https://huggingface.co/{NAME}.*HF_TOKEN"):
        open_source(NAME)


@pytest.mark.parametrize(("name", "answer"), [("outputz/tiny", "401"), (f"{NAME}@typo", "404: Invalid rev id")])
def test_an_unknown_name_or_revision_is_reported_as_no_folder_and_no_model(hub, name, answer):
    with pytest.raises(UserError, match=f"{name} is not a folder here, and the hub answered {answer}.*Check the name"):
        open_source(name)


def test_an_unreachable_hub_says_how_to_bring_the_model_by_hand(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(UserError, match=f"could not be fetched.*hf download {NAME} --local-dir"):
        open_source(NAME)


def test_pickled_weights_are_not_fetched(hub):
    for file in hub.folder.glob("model*"):
        file.unlink()
    (hub.folder / "pytorch_model.bin").write_bytes(b"a pickle")
    with pytest.raises(UserError, match=f"{NAME} has no model.safetensors.*save_pretrained"):
        open_source(NAME)
    assert not any(path.endswith(".bin") for path in hub.asked)


def open_on_two_nodes(settings):
    """With a short timeout, and a cache for each node."""
    node, local_rank = divmod(int(os.environ["RANK"]), 2)
    settings["HF_HUB_CACHE"] += f"/node-{node}"
    with mock.patch.multiple(constants, **settings), mock.patch.dict(os.environ, LOCAL_RANK=str(local_rank)):
        return open_source(NAME, Peers(timedelta(seconds=3))).folder.parents[2].name


@pytest.mark.slow
def test_one_rank_of_a_node_downloads_and_the_others_wait_longer_than_the_timeout(hub, ranks):
    hub.delays.append(6)
    assert ranks(4)(open_on_two_nodes, hub.settings) == ["node-0", "node-0", "node-1", "node-1"]
    assert hub.asked.count(f"/api/models/{NAME}/revision/main") == 2
