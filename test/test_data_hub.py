"""Hub names, through the real client, against a loopback server that follows the hub's HTTP API."""

import gzip
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest
from data_helpers import CHATML, corpus_of, hugging_face_folder, json_lines, texts_of, write
from huggingface_hub import constants

from torchtrain import UserError
from torchtrain.datasets import load_tokenizer, show_documents


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        listing = re.fullmatch(r"/api/(datasets/[^/]+/[^/]+)(?:/revision/.+)?", path)
        file = re.fullmatch(r"/(.+)/resolve/[^/]+/(.+)", path)
        repo = hub.repos.get((listing or file or [None, None])[1])
        if hub.is_down or repo is None:
            return self.answer(503) if hub.is_down else self.answer(401, {"X-Error-Code": "RepoNotFound"})
        commit = hashlib.sha1(repr(repo).encode()).hexdigest()
        hub.requests.append((self.command, path))
        if listing:
            siblings = [{"rfilename": name} for name in repo]
            info = {"id": listing[1], "sha": commit, "siblings": siblings, "cardData": hub.card}
            return self.answer(200, {}, json.dumps(info).encode())
        if (content := repo.get(file[2])) is None:
            return self.answer(404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = content if isinstance(content, bytes) else content.encode()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content)

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.requests, server.card = {}, [], None
        server.is_down = server.is_mirror = False
        url = f"http://127.0.0.1:{server.server_port}"
        # The client reads its environment variables once, on import.
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("TORCHTRAIN_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def record(text):
    return json_lines([{"text": text}])


def downloads(hub):
    return sorted(path.rsplit("/", 1)[1] for method, path in hub.requests if method == "GET" and "/resolve/" in path)


def test_alpaca_is_tatsu_labs_parquet_file(hub, capfd):
    out = pyarrow.BufferOutputStream()
    rows = [{"instruction": "Greet.", "input": "", "output": "Hello", "text": "Below is..."}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out)
    hub.repos["datasets/tatsu-lab/alpaca"] = {
        ".gitattributes": "",
        "README.md": "",
        "data/train-00000-of-00001-a09b74b3ef9c3b56.parquet": out.getvalue().to_pybytes(),
    }
    assert texts_of("alpaca") == ["### Instruction:\nGreet.\n\n### Response:\nHello"]
    assert capfd.readouterr() == ("", "")
    with pytest.raises(UserError, match=r"no validation files.*validation\.fraction"):
        corpus_of("alpaca", validation={"dataset": "alpaca"})


def test_c4_is_english_and_only_the_files_asked_for_are_fetched(hub):
    names = [f"{folder}/c4-train.0000{i}-of-01024.json.gz" for folder in ("en", "en.noclean") for i in range(4)]
    names.append("en/c4-validation.00000-of-00008.json.gz")
    hub.repos["datasets/allenai/c4"] = {name: gzip.compress(record(name).encode()) for name in names}
    corpus = corpus_of("c4", max_files=2, validation={"dataset": "c4"})
    assert list(show_documents(corpus.train, 9)) == [f"<s>{name}</s>" for name in names[:2]]
    assert list(show_documents(corpus.validation, 9)) == [f"<s>{names[-1]}</s>"]
    assert texts_of("hf://datasets/allenai/c4@v1/en.noclean/*.0000[13]-*") == [names[5], names[7]]
    assert ("GET", "/api/datasets/allenai/c4/revision/v1") in hub.requests
    assert len(downloads(hub)) == 5


def test_the_training_split_is_found_by_name_or_by_the_card(hub):
    hub.repos["datasets/a/b"] = {name: record(name) for name in ["test.jsonl", "train.jsonl", "x/1.jsonl"]}
    assert texts_of("a/b") == ["train.jsonl"]
    hub.card = {"configs": [{"config_name": "default", "data_files": [{"split": "train", "path": "x/*"}]}]}
    assert texts_of("a/b") == ["x/1.jsonl"]
    hub.card = {"configs": [{"config_name": "en"}, {"config_name": "de"}]}
    with pytest.raises(UserError, match=r"several subsets \(en, de\).*hf://datasets/a/b/"):
        texts_of("a/b")


def test_a_new_commit_is_fetched_and_the_last_one_serves_when_the_hub_is_down(hub, caplog):
    for text in ("old", "new", "new"):
        hub.repos["datasets/a/b"] = {"a.jsonl": record(text)}
        assert texts_of("a/b") == [text]
    assert len(downloads(hub)) == 2
    hub.is_down = True
    assert texts_of("a/b") == ["new"]
    assert "last known version" in caplog.text


def test_a_wrong_name_is_explained_and_a_local_path_is_not_sent(hub, tmp_path):
    with pytest.raises(UserError, match=r"data\.dataset = 'a/b' is not a file or folder here.*401.*HF_TOKEN"):
        texts_of("a/b")
    with pytest.raises(UserError, match=r"tokenizer\.path = 'a/b' is not a file or folder here.*401"):
        load_tokenizer("a/b")
    hub.repos["datasets/a/b"] = {"a.jsonl": record("remote")}
    with pytest.raises(UserError, match="matches no file"):
        texts_of("hf://datasets/a/b/*.csv")
    write(tmp_path / "a" / "c", "local")
    with pytest.raises(UserError, match="no such file or folder"):
        texts_of("a/b")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_tokenizer_comes_with_its_template_and_without_the_weights(hub, monkeypatch, is_mirror):
    hub.is_mirror = is_mirror
    folder = hugging_face_folder("bytes", CHATML)
    hub.repos["a/b"] = {"model.safetensors": "weights"} | {path.name: path.read_bytes() for path in folder.iterdir()}
    assert load_tokenizer("a/b").fingerprint == load_tokenizer(folder).fingerprint
    assert downloads(hub) == ["tokenizer.json", "tokenizer_config.json"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_tokenizer("a/b").chat_template == CHATML
