"""Hub names, with the real client and a small hub on loopback."""

import hashlib
import json
import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from huggingface_hub import constants
from test_huggingface import edit_json, logit_gap, save_random_llama

from torchtrain import UserError
from torchtrain.runtime.peers import Peers
from torchtrain.sources import open_source, tokenizer_of

NAME, COMMIT = "someone/llama", "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as NAME. A gated repository shows its listing, but not its files."""

    def do_GET(self):
        path, files = self.path.split("?")[0], {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        name = path.rpartition("/")[2]
        self.server.asked.append(path)
        time.sleep(self.server.delays.pop() if self.server.delays and NAME in path else 0)
        if NAME not in path:
            self.answer(404, code="RepoNotFound")
        elif "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            self.answer(200, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(info).encode())
        elif self.server.gated:
            self.answer(401, code="GatedRepo")
        else:
            self.answer(200, files[name]) if name in files else self.answer(404, code="EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body=b"", code=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for key, value in (headers | {"X-Error-Code": code}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.asked, server.delays, server.gated = tmp_path / "llama", [], [], False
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
    (hub.folder / "consolidated.safetensors").write_bytes(b"the same weights in another layout")
    assert logit_gap(NAME, hub.reference) < 1e-4
    assert all("/model-0000" in path for path in weights_asked_for(hub))
    hub.shutdown()
    hub.server_close()
    assert logit_gap(NAME, hub.reference) < 1e-4


def test_a_revision_is_passed_on(hub):
    open_source(f"https://huggingface.co/{NAME}@v2")
    assert f"/api/models/{NAME}/revision/v2" in hub.asked


def test_no_weights_are_fetched_for_a_tokenizer_or_for_another_architecture(hub):
    assert (tokenizer_of(NAME) / "tokenizer.json").read_bytes() == (hub.folder / "tokenizer.json").read_bytes()
    edit_json(tokenizer_of(NAME) / "config.json", model_type="gemma")
    with pytest.raises(UserError, match='model_type = "gemma"'):
        open_source(NAME)
    assert not weights_asked_for(hub)


def test_a_gated_model_says_where_to_ask_and_how_to_log_in(hub):
    hub.gated = True
    with pytest.raises(UserError, match=f"401.*ask for access at https://huggingface.co/{NAME}.*HF_TOKEN"):
        open_source(NAME)


def test_an_unknown_name_is_reported_as_no_folder_and_no_model(hub):
    with pytest.raises(UserError, match="outputz/tiny is not a folder here, and the hub answered 404"):
        open_source("outputz/tiny")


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


def open_with_a_short_timeout(settings):
    with mock.patch.multiple(constants, **settings):
        return open_source(NAME, Peers(timedelta(seconds=3))).shape.dim


@pytest.mark.slow
def test_ranks_wait_longer_than_the_timeout_for_one_that_still_downloads(hub, ranks):
    hub.delays.append(6)
    assert ranks(4)(open_with_a_short_timeout, hub.settings) == [32] * 4
