"""A password or a signed query reaches its server, and nothing that is written or shown."""

import base64
import gzip
import io
import logging
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from support.data import PROSE, corpus_of, json_lines, texts_of, tokens_of, write
from support.runs import contents, curve, run

from torchtrain import UserError, load_config, train
from torchtrain.cli import main
from torchtrain.config import dump_config
from torchtrain.datasets import prepare_corpus

PASSWORD, SIGNATURE, TOKEN = "Pa55-planted", "51gn-planted", "t0ken-planted"
LOGIN = base64.b64encode(f"me:{PASSWORD}".encode()).decode()
VARIABLES = ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "WANDB_API_KEY")


class Handler(BaseHTTPRequestHandler):
    """Serves the folder web/, in ranges, to those who have the password or the signature."""

    def do_GET(self):
        name, _, query = self.path.partition("?")
        path = self.server.folder / (name[1:] + "".join(query.partition("&id=")[2:]))
        status, body = (200, path.read_bytes()) if path.is_file() else (404, b"")
        if self.headers["Authorization"] != f"Basic {LOGIN}" and SIGNATURE not in query:
            status, body = 403, b""
        elif name == "/broken.txt":
            status, body = (200, b"text") if self.command == "HEAD" else (500, b"")
        elif status == 200 and self.headers["Range"]:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHTRAIN_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = tmp_path / "web"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, port = server.server_address
        assert address == "127.0.0.1"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}:{port}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in VARIABLES:
            monkeypatch.setenv(name, TOKEN)
        yield f"{address}:{port}"
        server.shutdown()


def records(start):
    return json_lines({"text": PROSE[i : i + 200]} for i in range(start, start + 2000, 200))


def assert_no_secret(*shown):
    written = {path: content for path, content in contents(Path()).items() if path.parts[0] != "mine.toml"}
    everything = {f"output {i}": text.encode() for i, text in enumerate(shown)} | written
    for secret in ("planted", LOGIN):
        assert not [place for place, content in everything.items() if secret.encode() in content + str(place).encode()]


@pytest.mark.slow
def test_no_command_writes_or_prints_a_secret_and_a_resume_takes_it_from_the_command(host, capfd, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    write(Path("web/a.jsonl.gz"), gzip.compress(records(0).encode()))
    write(Path("web/b.jsonl"), records(3000) + "a bad line\n")
    write(Path("web/c.jsonl"), records(6000))
    signed, with_login = f"http://{host}/%s?Expires=1&Signature={SIGNATURE}/x", f"http://me:{PASSWORD}@{host}/%s"
    Path("mine.toml").write_text(f"""
        job = {{dump_folder = "run", device = "cpu"}}
        model = {{dim = 16, n_heads = 2, n_layers = 1, hidden_dim = 16}}
        tokenizer = {{vocab_size = 300}}
        training = {{steps = 2, seq_len = 16, global_batch_size = 2}}
        metrics = {{enable_wandb = true, enable_tensorboard = true}}
        data = {{dataset = ["{signed % "a.jsonl.gz"}"], skip_bad_records = true}}
        validation = {{dataset = ["{signed % "c.jsonl"}", "{with_login % "c.jsonl"}"], steps = 1}}
        stages = [{{from_step = 2, dataset = [{{path = "{with_login % "b.jsonl"}"}}]}}]
        extra = {{database = "postgres://me:{PASSWORD}@{host}/runs"}}
    """)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(sys, "argv", ["train.py", f"--data.dataset={with_login % 'b.jsonl'}"])
    train(load_config("mine.toml"))
    assert list(Path("run").glob("wandb/offline-run-*/*.wandb")) and PASSWORD in sys.argv[1]

    further = ["--training.steps=3", "--metrics.enable_wandb=false"]
    for command in (["run/config.toml"], ["--job.dump_folder=run"]):
        with pytest.raises(UserError, match=r"data.dataset = .*a\.jsonl\.gz\?\*\*\*.* Give the whole address again"):
            train(load_config([*command, *further]))
    write(Path("mine.toml"), Path("mine.toml").read_text().replace("Expires=1", "Expires=2"))
    train(load_config(["mine.toml", *further]))
    assert [row["step"] for row in curve("run")] == [1, 2, 3]

    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n"))
    monkeypatch.setenv("GLIBC_TUNABLES", "")  # or check would leave its own in this process
    check = ["check", "--only=real steps", "--nproc=1", "--job.device=cpu"]
    for command in (
        ["config", "mine.toml"],
        ["prepare", "mine.toml", "--out=web/tokens", "--show=1"],
        ["data", "mine.toml", "--step=2"],
        ["data", "mine.toml", "--json"],
        ["prepare", f"--data.dataset={with_login % 'tokens'}", f"--tokenizer.path={with_login % 'tokens/tokenizer'}"],
        ["eval", "run", f"--data.dataset={signed % 'c.jsonl'}", "--job.device=cpu"],
        ["export", "run", "exported"],
        ["generate", "run", "--prompt=a", "--max-new-tokens=1", "--device=cpu"],
        ["chat", "run", "--max-new-tokens=1", "--device=cpu"],
        ["sweep", "mine.toml", "--over=optimizer.lr=0.1,0.2", "--job.dump_folder=swept", *further, "--nproc=1"],
        ["compare", "run", "swept", "--out=curves.svg"],
        ["compare", "run", "swept", "--json"],
        ["plan", "mine.toml", "--gpus=1", "--gpu-type=h100"],
        [*check, "mine.toml", "--only=disk space"],
        [*check, "--model.init_from=exported", f"--data.dataset={with_login % 'c.jsonl'}"],
        [*check, "--model.init_from=exported", f"--data.dataset={signed % 'broken.txt'}", "--json"],
    ):
        assert main(command) == 0
    out, err = capfd.readouterr()
    assert f'"http://***@{host}/c.jsonl"' in out and "b.jsonl, line 11" in caplog.text
    assert out.count("chosen for fine-tuning") == 2 and out.count("the data cannot be prepared") == 1
    assert f"val_loss/http://{host}/c.jsonl?***" in Path("run/metrics.jsonl").read_text()
    assert_no_secret(out, err, caplog.text)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("prepare --data.dataset=http://me:{0}@{1}/none.txt", "no such object"),
        ("prepare --data.dataset=http://{0}@{1}/none.txt?{0}", "no such object"),
        ("prepare --data.dataset=http://me:{0}@{1}/broken.txt?sig={0}", "500"),
        ("prepare --data.dataset=s3://me:{0}/{0}@bucket/a", "Set AWS_ACCESS_KEY_ID"),
        ("prepare --out=s3://me:{0}@bucket/a", "Set AWS_ACCESS_KEY_ID"),
        ("prepare --out=nowhere://me:a@{0}@{1}/a", "fsspec knows no"),
        ("prepare --tokenizer.path=http://{1}/tokenizer.json?sig={0}", "not in a prepared folder"),
        ("prepare --model.init_from=http://me:{0}@{1}/model", "is not a folder"),
        ("export http://me:{0}@{1}/model out", "is not a folder"),
        ("config --data.datset=http://me:{0}@{1}/a.txt", "data.dataset"),
        ("config --training.steps=http://me:{0}@{1}/a.txt", "training.steps"),
    ],
)
def test_no_error_shows_a_secret_even_with_its_causes(host, capsys, monkeypatch, command, said):
    monkeypatch.setenv("TORCHTRAIN_TRACEBACK", "1")
    with pytest.raises(SystemExit):
        main(command.format(PASSWORD, host).split())
    out, err = capsys.readouterr()
    assert said in err
    assert_no_secret(out, err)


def test_a_crash_shows_no_secret(host):
    crash = "import os, sys, torchtrain.runtime.program as p\nwith p.program(): raise KeyError(sys.argv[1], os.environ)"
    status, output = run([sys.executable, "-c", crash, f"http://me:{PASSWORD}@{host}/a?sig={SIGNATURE}"], ".")
    assert status == 1 and f"KeyError: ('http://***@{host}/a?***'" in output and "'HF_TOKEN': '***'" in output
    assert_no_secret(output)


def test_ranks_share_no_secret_through_the_cache(host):
    write(Path("web/a.jsonl"), records(0))
    config = load_config(None, {"data.dataset": f"http://me:{PASSWORD}@{host}/a.jsonl"})
    sections = config.data, config.tokenizer, config.validation
    prepare_corpus(*sections, seq_len=8, default_vocab_size=300, size=2, launch="one")
    assert_no_secret()


def test_a_query_hides_no_extension_and_may_pick_the_object(host):
    write(Path("web/a.csv.gz"), gzip.compress(b"text\none"))
    assert texts_of(f"http://{host}/a.csv.gz?sig={SIGNATURE}/b.json") == ["one"]
    np.save("web/ids.npy", np.arange(40))
    assert tokens_of(corpus_of(f"http://{host}/ids.npy?sig={SIGNATURE}").train) == list(range(40))
    for name in "12":  # of one size, and with one ETag
        write(Path(f"web/get{name}"), name)
        assert texts_of(f"http://{host}/get?sig={SIGNATURE}&id={name}") == [name]


@pytest.mark.parametrize(
    "name",
    [
        "hf://datasets/a/b@refs/pr/3/x?.jsonl",
        "s3://bucket/part-0?/date=1/a@b.txt",
        "abfs://container@account.example/a.txt",
        "http://localhost:8000/a@b.txt",
        "what?name=a:b@c.txt",
    ],
)
def test_a_name_with_no_secret_is_written_as_it_is(name):
    assert f'dataset = "{name}"' in dump_config(load_config(None, {"data.dataset": name}))


@pytest.mark.parametrize("password", ["2024.Spring", "7:up", "1,a", "5)x", "12345"])
def test_a_password_that_starts_like_a_port_is_not_written(password):
    written = dump_config(load_config(None, {"data.dataset": f"sftp://bob:{password}@host:22/a.txt"}))
    assert 'dataset = "sftp://***@host:22/a.txt"' in written
