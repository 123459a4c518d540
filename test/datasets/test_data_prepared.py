"""`prepare --out` writes a folder that gives the same run with no raw files, on a disk or in a bucket."""

import itertools
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from support.crashes import crash_at
from support.data import PROSE, corpus_of, corpus_of_config, json_lines, sentencepiece_file, tokens_of, write
from support.file_operations import file_operations
from support.runs import contents, curve, small
from support.s3 import assert_loopback, serve_s3

from torchtrain import TorchtrainError, UserError, load_config, threads, train
from torchtrain.commands.prepare import prepare
from torchtrain.datasets import train_batches
from torchtrain.datasets.publish import publish
from torchtrain.datasets.sources import file_groups
from torchtrain.datasets.sources.prepared import Folder
from torchtrain.datasets.store import tokenise

TEXTS = [PROSE[i : i + 100] for i in range(0, 6000, 100)]


@pytest.fixture(autouse=True)
def _in_a_folder_with_raw_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tokenise, "SHARD_CHARS", 1200)
    monkeypatch.setattr(file_groups, "GROUP_BYTES", 1500)
    monkeypatch.setattr(threads, "READS_AHEAD", 8)
    for i in range(4):
        write(Path(f"raw/text/{i}.jsonl"), json_lines({"text": text} for text in TEXTS[10 * i : 10 * i + 10]))
    write(Path("raw/chat.jsonl"), json_lines({"prompt": text[:9], "completion": text[9:19]} for text in TEXTS[:9]))
    np.save("raw/ids.npy", np.arange(3000) % 290)
    shutil.copy(sentencepiece_file(), "raw/my.model")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_s3(tmp_path_factory.mktemp("s3")) as relay:
        (relay.folder / "data").mkdir()
        yield relay


@pytest.fixture
def bucket(server, tmp_path):
    """An address for --out, and the folder behind it."""
    assert_loopback()
    server.reset()
    return f"s3://data/{tmp_path.name}", server.folder / "data" / tmp_path.name


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.slow)])
def out(request):
    return ("tokens", Path("tokens")) if request.param == "disk" else request.getfixturevalue("bucket")


def config_of(dataset="raw/text", **keys):
    keys = {"data.dataset": dataset, "tokenizer.path": "raw/my.model", "training.seq_len": 32} | keys
    keys["data.overlong"] = "drop_or_split"  # the chats are longer than that
    return load_config(None, {key.replace("__", "."): value for key, value in keys.items() if value is not None})


def run_of(config):
    """All that a run takes from its data."""
    stages = corpus_of_config(config, 300).by_stage().values()
    every = [samples for stage in stages for samples in (stage.train, stage.validation) if samples is not None]
    return [(each.fingerprint, [np.array(each.at_position(i, 0)).tolist() for i in range(3)]) for each in every]


def tokenised_files(monkeypatch):
    read, real = [], tokenise.segments_of
    monkeypatch.setattr(tokenise, "segments_of", lambda file, *rest: read.append(file.path) or real(file, *rest))
    return read


def test_a_mix_with_validation_and_a_stage_is_the_same_with_no_raw_files(out):
    address, _ = out
    mix = [{"path": path, "weight": weight} for path, weight in [("raw/text", 0.7), ("raw/ids.npy", 0.1)]]
    raw = config_of(mix, validation__dataset="raw/text/0.jsonl", stages=[{"from_step": 4, "dataset": "raw/chat.jsonl"}])
    expected = run_of(raw)
    assert len(expected) == 4 and len(prepare(raw, show=1, out=address)) == 2
    shutil.rmtree("raw"), shutil.rmtree("cache")
    stages = [{"from_step": 4, "dataset": f"{address}#stage-4"}]
    assert run_of(config_of(address, validation__dataset=address, stages=stages)) == expected


@pytest.mark.slow
def test_a_run_resumes_on_a_bucket_and_another_starts_there_with_the_same_curve(bucket, tmp_path):
    address, _ = bucket
    keys = {"data__dataset": "raw/text", "validation__fraction": 0.1, "training__steps": 4, "checkpoint__interval": 2}
    train(small(tmp_path / "raw run", **keys))
    prepare(small(tmp_path / "unused", **keys), out=address)
    shutil.copytree(tmp_path / "raw run", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-4"))
    shutil.rmtree("raw"), shutil.rmtree("cache")
    for name in ("resumed", "new"):
        train(small(tmp_path / name, **keys | {"data__dataset": address}))
        assert curve(tmp_path / name) == curve(tmp_path / "raw run")


@pytest.mark.parametrize(
    ("out", "tokenizer"),
    [("disk", None), pytest.param("bucket", "raw/my.model", marks=pytest.mark.slow)],
    indirect=["out"],
)
def test_on_a_new_machine_only_an_added_file_is_tokenised(out, monkeypatch, tokenizer):
    address, folder = out
    config = config_of(**{"tokenizer.path": tokenizer, "tokenizer.vocab_size": None if tokenizer else 300})
    prepare(config, out=address)
    before = {path: path.stat().st_mtime_ns for path in folder.glob("shards/*")}
    shutil.rmtree("cache")
    write(Path("raw/text/1b.jsonl"), json_lines({"text": text} for text in TEXTS[50:]))
    read = tokenised_files(monkeypatch)
    prepare(config, out=address)
    assert read == ["raw/text/1b.jsonl"]
    assert before.items() < {path: path.stat().st_mtime_ns for path in folder.glob("shards/*")}.items()
    assert run_of(config_of(address, **{"tokenizer.path": None})) == run_of(
        config_of(**{"tokenizer.path": f"{address}/tokenizer"})
    )


def test_nodes_that_share_only_the_bucket_divide_the_files(bucket, monkeypatch):
    address, _ = bucket
    read = tokenised_files(monkeypatch)
    both_done, write_json = threading.Barrier(2), Folder.write_json

    def in_step(self, name, value):
        """The nodes finish each file at the same time, so that neither has cause to take on the other's."""
        write_json(self, name, value)
        if self.is_remote and name.startswith("parts/"):
            both_done.wait(60)

    monkeypatch.setattr(Folder, "write_json", in_step)
    configs = [config_of(data__cache_folder=f"node {rank}") for rank in range(2)]
    other = threading.Thread(target=publish, args=(configs[1], configs[1].tokenizer, 0, address, 1, 2))
    other.start()
    publish(configs[0], configs[0].tokenizer, 0, address, 0, 2)
    other.join()
    assert sorted(read) == [f"raw/text/{i}.jsonl" for i in range(4)]
    assert [len(list(Path(f"node {rank}").glob("v1/work/*"))) for rank in range(2)] == [2, 2]
    assert not list(Path().glob("node */**/*.shard"))  # a node needs no room for its share
    assert run_of(config_of(address)) == run_of(config_of())


def test_rank_0_finishes_the_share_of_a_rank_that_never_came(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3"), monkeypatch.setenv("SLURM_PROCID", "0")
    prepare(config_of(), out="tokens")
    assert run_of(config_of("tokens")) == run_of(config_of())


@pytest.mark.slow
@pytest.mark.parametrize("how", ["kill", "fail"])
@pytest.mark.exhaustive(but=["kill"])
def test_after_a_crash_at_any_file_operation_the_same_command_gives_the_same_folder(tmp_path, monkeypatch, how):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # it only costs time here
    write(Path("raw/small.jsonl"), json_lines({"text": text} for text in TEXTS[:9]))  # two shards
    config = config_of(["raw/small.jsonl", "raw/ids.npy"], data__cache_folder="work/cache")

    def written():
        prepare(config, out="work/tokens")
        files = {path: content for path, content in contents(Path("work/tokens")).items() if path.suffix != ".partial"}
        from_cache = tokens_of(corpus_of_config(config).train)
        shutil.rmtree("work")
        return files, from_cache

    expected, hit = written(), set()
    for n in itertools.count():
        outcome = crash_at(n, how, lambda: prepare(config, out="work/tokens"), tmp_path / "work")
        assert outcome.error is None or isinstance(outcome.error, TorchtrainError), outcome
        assert written() == expected, outcome
        if not outcome.operation:
            break
        hit.add(outcome.operation.split("/")[0])
    assert hit >= {f"{what} {where}" for what in ("write", "os.rename") for where in ("cache", "tokens")}


@pytest.mark.parametrize("name", ["shards/*", "index.json", "torchtrain-tokens.json", "tokenizer/tokenizer.model"])
def test_a_changed_or_missing_file_is_one_message_that_names_it(out, name):
    address, folder = out
    prepare(config_of("raw/text/0.jsonl"), out=address)
    path = max(folder.glob(name))
    content = path.read_bytes()
    harmed = [content[:200] + bytes([content[200] ^ 1]) + content[201:], content[:90], None]
    for replacement in harmed:
        shutil.rmtree("cache", ignore_errors=True)
        path.unlink() if replacement is None else path.write_bytes(replacement)
        with pytest.raises(TorchtrainError, match=f"{address}/{path.relative_to(folder)} is .*prepare --out"):
            tokens_of(corpus_of(address, tokenizer=None).train)
    prepare(config_of("raw/text/0.jsonl"), out=address)
    assert path.read_bytes() == content


def test_a_start_takes_the_same_few_operations_for_any_number_of_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("torchtrain.datasets.samples._SCAN", 10)
    counts = []
    for name, dataset in [("few", "raw/text/0.jsonl"), ("many", "raw/text")]:
        prepare(config_of(dataset), out=name)
        with file_operations(tmp_path) as seen:
            corpus_of(tmp_path / name, tokenizer=None)
        counts.append((len(list(Path(name).glob("shards/*"))), len(seen)))
    assert counts[0][0] * 4 == counts[1][0] and 0 < counts[0][1] == counts[1][1]


def test_coming_sequences_are_fetched_ahead_as_ranges_and_only_so_many(bucket, server, monkeypatch):
    address, _ = bucket
    monkeypatch.setattr(threads, "READS_AHEAD", 16)
    prepare(config_of("raw/ids.npy"), out=address)
    samples, arrived = corpus_of(address, tokenizer=None, seq_len=8).train, threading.Semaphore(0)
    server.reset()
    server.on_request = lambda *_: arrived.release()
    steps = train_batches(samples, seed=0, start=0, global_batch_size=4, micro_batch_size=None, rank=0, size=1)
    next(steps)
    assert all(arrived.acquire(timeout=30) for _ in range(4 + 16)) and not arrived.acquire(timeout=0.2)
    assert {method for method, _, _ in server.requests} == {"GET"}
    assert max(size for _, _, size in server.requests) <= 2 * (2048 + 128 + 4)  # of the shard's three blocks


def test_a_read_that_fails_ahead_spoils_no_earlier_step():
    steps = threads.fetch_ahead(lambda n: 6 // n, [[1, 2], [3], [0]], is_remote=True)
    assert [next(steps), next(steps)] == [[6, 3], [2]]
    with pytest.raises(ZeroDivisionError):
        next(steps)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"tokenizer.path": str(sentencepiece_file("llama"))}, "another tokenizer .*/tokens/tokenizer"),
        ({"tokenizer.path": None, "tokenizer.vocab_size": 500}, "Unset tokenizer.vocab_size"),
        ({"data.train_on_prompts": True}, "not prepared with data.train_on_prompts = true"),
        ({"data.dataset": "tokens#stage-2"}, "has no #stage-2, only #train"),
        ({"data.dataset": ["tokens", "raw/chat.jsonl"]}, "Give each entry a weight"),
    ],
)
def test_what_a_prepared_folder_cannot_honour_is_refused(keys, problem):
    prepare(config_of([{"path": "raw/ids.npy", "weight": 1}, {"path": "raw/chat.jsonl", "weight": 3}]), out="tokens")
    with pytest.raises(UserError, match=problem):
        run_of(config_of("tokens", **keys))


def test_a_weight_for_a_prepared_folder_is_divided_among_its_sources():
    prepare(config_of([{"path": "raw/ids.npy", "weight": 1}, {"path": "raw/chat.jsonl", "weight": 3}]), out="tokens")
    corpus = corpus_of([{"path": "tokens", "weight": 2}, {"path": "raw/text", "weight": 5}])
    assert [stream.weight for stream in corpus.train.streams] == [0.5, 1.5, 5]


def test_out_never_writes_among_other_files_or_over_another_tokenizer():
    prepare(config_of(), out="raw/text/tokens")
    before = contents(Path("raw"))
    with pytest.raises(UserError, match="raw holds other files"):
        prepare(config_of(), out="raw")
    with pytest.raises(UserError, match="was prepared with another tokenizer"):
        prepare(config_of(**{"tokenizer.path": str(sentencepiece_file("llama"))}), out="raw/text/tokens")
    assert contents(Path("raw")) == before
    assert run_of(config_of()) == run_of(config_of("raw/text/tokens"))  # nor is the folder taken for raw data


@pytest.mark.parametrize("lists_its_files", [True, False])
def test_out_never_replaces_other_data(lists_its_files):
    prepare(config_of("raw/text/[01].jsonl"), out="tokens")
    if not lists_its_files:
        Path("tokens/files.json").unlink()
    expected = run_of(config_of("tokens"))
    write(Path("other/0.jsonl"), Path("raw/text/0.jsonl").read_text().replace("a", "b"))
    shutil.copy("raw/text/1.jsonl", "other")
    for dataset in ("raw/chat.jsonl", "raw/text/0.jsonl", "other"):
        with pytest.raises(UserError, match=r"tokens was prepared from files that this config lacks.* a new folder"):
            prepare(config_of(dataset), out="tokens")
    assert run_of(config_of("tokens")) == expected
    prepare(config_of(str(shutil.move("raw/text", "moved"))), out="tokens")
    assert run_of(config_of("tokens")) == run_of(config_of("moved")) != expected


@pytest.mark.slow
def test_a_run_that_loses_a_shard_saves_and_goes_on_to_the_same_curve_once_it_is_back(tmp_path):
    keys = {"data__dataset": "tokens", "tokenizer__vocab_size": None, "training__steps": 6}
    prepare(config_of(), out="tokens")
    train(small(tmp_path / "unbroken", **keys))
    with pytest.raises(TorchtrainError, match=r"\.shard is missing\. Restore it"):
        train(small(tmp_path / "run", **keys), after_step=lambda *_: shutil.rmtree("tokens/shards", ignore_errors=True))
    assert list(tmp_path.glob("run/checkpoint/step-[1-4]"))  # it first trains on what it had read ahead
    prepare(config_of(), out="tokens")
    train(small(tmp_path / "run", **keys))
    assert curve(tmp_path / "run") == curve(tmp_path / "unbroken")
