"""The token cache is never stale, follows its data, and is built once, whoever asks and however they end."""

import gzip
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.data import (
    PROSE,
    corpus_of,
    json_lines,
    sentencepiece_file,
    sentencepiece_model,
    texts_of,
    tokens_of,
    write,
)
from support.file_operations import file_operations

from torchtrain import UserError
from torchtrain.config.data import DataSection, ValidationSection
from torchtrain.config.reading import TokenizerSection
from torchtrain.datasets import prepare_corpus
from torchtrain.datasets import progress_bar as progress
from torchtrain.datasets.cache import locked, open_cache
from torchtrain.datasets.sources import file_groups
from torchtrain.datasets.sources.prepared import Folder
from torchtrain.datasets.sources.source import find_sources
from torchtrain.datasets.store import tokenise as build
from torchtrain.datasets.store import writer

TEXTS = [PROSE[i : i + 500] for i in range(0, 60_000, 500)]
RECORDS = json_lines({"text": text} for text in TEXTS)
SPAWN = multiprocessing.get_context("spawn")


def expected_tokens(texts=TEXTS):
    return [token for ids in sentencepiece_model().encode(texts) for token in (1, *ids, 2)]


def shards(cache):
    """A shard that is written again gets another inode."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(cache).glob("*/store/shards/*.shard")}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "SHARD_CHARS", 5000)
    return tmp_path / "cache"


def prepare_as_rank(dataset, tokenizer, rank=0, size=1, barrier=None, killed_after=None, **options):
    """In a process of its own, with small shards. Gives the fingerprint and the shards that this process wrote."""
    build.SHARD_CHARS, file_groups.GROUP_BYTES = 5000, 25_000
    write_file, written = Folder.write, []

    def watched(folder, name, content):
        if not name.endswith(".shard"):
            return write_file(folder, name, content)
        if len(written) == killed_after:
            os.kill(os.getpid(), signal.SIGKILL)
        if barrier and not written:
            barrier.wait(60)  # passes only if every rank is making a shard at the same time
        write_file(folder, name, content)
        written.append(Path(folder.address, name))

    Folder.write = watched
    return corpus_of(dataset, tokenizer, rank=rank, size=size, **options).train.fingerprint, written


def test_an_edit_is_seen_even_with_the_same_size_and_time_stamp(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(file_groups, "_CLOCK_TICK_NS", 0)  # as if the file were old, so that its hash is remembered
    path = write(tmp_path / "a.txt", "one")
    before = path.stat()
    assert texts_of(path) == ["one"]
    assert list(cache.glob("*/digests/*.json"))
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(write(path, "two"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts_of(path) == ["two"]


def test_moved_data_and_a_saved_tokenizer_find_the_same_cache(tmp_path, cache):
    write(tmp_path / "here" / "a.jsonl", RECORDS)
    first = corpus_of(tmp_path / "here", tokenizer=None)
    built = shards(cache)
    first.tokenizer.save(tmp_path / "saved")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    again = corpus_of(tmp_path / "there", tmp_path / "saved", seq_len=5, shuffle=False)
    assert (again.train.fingerprint, shards(cache)) == (first.train.fingerprint, built)
    assert len(built) > 10


def test_whatever_changes_the_tokens_changes_the_fingerprint(tmp_path, cache):
    path = write(tmp_path / "a.jsonl", json_lines({"instruction": "Greet.", "output": f"Hello {i}"} for i in range(20)))
    changes = [
        {},
        {"text_field": "output"},
        {"train_on_prompts": True},
        {"format": "text"},
        {"tokenizer": sentencepiece_file("llama")},
        {"validation": {"fraction": 0.5}},
    ]
    assert len({corpus_of(path, **change).train.fingerprint for change in changes}) == len(changes)


def test_a_damaged_or_missing_shard_is_made_again_and_no_other(tmp_path, cache):
    path = write(tmp_path / "a.jsonl", RECORDS)
    corpus_of(path)
    before = shards(cache)
    cut, gone = sorted(before)[3:5]
    os.truncate(cut, 100)
    gone.unlink()
    assert tokens_of(corpus_of(path).train) == expected_tokens()
    assert {path for path, identity in shards(cache).items() if identity != before[path]} == {cut, gone}


def test_a_file_that_changes_during_the_build_is_not_cached(tmp_path, cache, monkeypatch):
    path = write(tmp_path / "a.txt", "one")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="changed while it was being read"):
        patch.setattr(writer, "Reader", lambda *given, real=writer.Reader: write(path, "other") and real(*given))
        texts_of(path)
    assert texts_of(write(path, "one")) == ["one"]


def test_a_killed_build_goes_on_where_it_stopped(tmp_path, cache):
    path = write(tmp_path / "a.jsonl.gz", gzip.compress(RECORDS.encode()))
    process = SPAWN.Process(target=prepare_as_rank, args=(path, sentencepiece_file()), kwargs={"killed_after": 4})
    process.start()
    process.join()
    before = shards(cache)
    assert (process.exitcode, len(before)) == (-signal.SIGKILL, 4)
    assert tokens_of(corpus_of(path).train) == expected_tokens()
    assert before.items() < shards(cache).items()


@pytest.mark.slow
@pytest.mark.parametrize("n_files", [1, 8])
def test_ranks_share_the_work_and_do_none_twice(tmp_path, cache, monkeypatch, n_files):
    each = len(TEXTS) // n_files
    for i in range(n_files):
        write(tmp_path / "data" / f"{i}.jsonl", json_lines({"text": text} for text in TEXTS[i * each : (i + 1) * each]))
    with SPAWN.Manager() as manager, ProcessPoolExecutor(3, SPAWN) as pool:
        barrier = manager.Barrier(3)
        jobs = [
            pool.submit(prepare_as_rank, tmp_path / "data", sentencepiece_file(), rank, 3, barrier) for rank in range(3)
        ]
        fingerprints, written = zip(*(job.result() for job in jobs), strict=True)
    assert sorted(path for paths in written for path in paths) == sorted(shards(cache))
    monkeypatch.setattr(file_groups, "GROUP_BYTES", 25_000)
    samples = corpus_of(tmp_path / "data").train
    assert (set(fingerprints), tokens_of(samples)) == ({samples.fingerprint}, expected_tokens())


def test_nodes_that_share_no_disk_train_the_same_tokenizer(tmp_path):
    with ProcessPoolExecutor(2, SPAWN, max_tasks_per_child=1) as pool:
        jobs = [
            pool.submit(
                prepare_as_rank, write(node / "a.jsonl", RECORDS), None, rank, 2, cache_folder=str(node / "cache")
            )
            for rank, node in enumerate([tmp_path / "a", tmp_path / "b"])
        ]
        (first, written), (second, also_written) = (job.result() for job in jobs)
    assert first == second
    assert len(written) == len(also_written) > 10


def test_a_long_wait_names_its_lock_and_goes_on_when_that_is_free(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("torchtrain.datasets.cache.QUIET_WAIT_SECONDS", 0.01)

    def take(wait):
        with locked(tmp_path / "a", wait=wait) as is_mine:
            return is_mine

    with ThreadPoolExecutor(1) as pool:
        with locked(tmp_path / "a", wait=True):
            assert not take(wait=False)
            waiting, deadline = pool.submit(take, wait=True), time.monotonic() + 30
            while not caplog.text and time.monotonic() < deadline:
                time.sleep(0.01)
            assert f"holds {tmp_path / 'a.lock'}" in caplog.text
            assert not waiting.done()
        assert waiting.result()


def test_more_shards_than_open_files_can_be_read(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(build, "SHARD_CHARS", 1)
    before = len(os.listdir("/dev/fd"))
    assert tokens_of(corpus_of(write(tmp_path / "a.jsonl", RECORDS)).train) == expected_tokens()
    assert len(os.listdir("/dev/fd")) - before < 100 < len(shards(cache))


def test_long_work_shows_its_progress_on_rank_0_alone(tmp_path, cache, monkeypatch, capsys):
    corpus_of(write(tmp_path / "short.txt", PROSE[:500]))
    monkeypatch.setattr(progress, "REFRESH_SECONDS", 0)
    corpus_of(write(tmp_path / "b.txt", PROSE[:600]), rank=1, size=2)
    assert capsys.readouterr() == ("", "")
    corpus_of(write(tmp_path / "a.jsonl", RECORDS))
    assert re.search(r"Tokenising \S+a.jsonl: 100%", capsys.readouterr().err)


def test_the_default_folder_follows_xdg_and_no_torch_is_imported(tmp_path):
    program = (
        "import sys; from support.data import texts_of; texts_of(sys.argv[1]);"
        "assert not {'torch', 'pyarrow', 'huggingface_hub', 'jinja2'} & set(sys.modules)"
    )
    changed = {"TORCHTRAIN_CACHE": "", "XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(
        [sys.executable, "-c", program, write(tmp_path / "a.txt", "a")], env=os.environ | changed, check=True
    )
    assert shards(tmp_path / "torchtrain")


def test_another_nodes_partial_file_is_left_alone_and_a_killed_ones_is_deleted(tmp_path, cache, monkeypatch):
    """Locks that bind one node alone, as Lustre's localflock: two processes make the same shard."""
    path, replace, stale = write(tmp_path / "a.jsonl", RECORDS), Path.replace, []
    monkeypatch.setattr(writer, "locked", lambda *_, **__: nullcontext(True))

    def overtaken(partial, target):
        if target.suffix == ".shard" and not stale:
            stale.append(write(target.with_name("3.shard.killed.partial"), "x"))
            os.utime(stale[0], (0, time.time() - 7200))
            assert tokens_of(corpus_of(path).train) == expected_tokens()  # the other node
        return replace(partial, target)

    monkeypatch.setattr(Path, "replace", overtaken)
    assert tokens_of(corpus_of(path).train) == expected_tokens()
    assert not stale[0].exists()


def test_after_a_file_is_added_only_its_group_is_tokenised(tmp_path, cache, monkeypatch, caplog):
    monkeypatch.setattr(file_groups, "GROUP_BYTES", 25_000)  # two files
    for i in range(1, 6):
        records = [{"prompt": text[:200], "completion": text[200:]} for text in TEXTS[i * 17 : (i + 1) * 17]]
        write(tmp_path / "data" / f"{i}.jsonl", json_lines([*records, {"prompt": "a", "completion": ""}]))
    corpus_of(tmp_path / "data")
    write(tmp_path / "data" / "9.jsonl", json_lines({"text": text} for text in TEXTS[:17]))
    caplog.clear()
    read, segments_of = [], build.segments_of
    monkeypatch.setattr(build, "segments_of", lambda file, *rest: read.append(file) or segments_of(file, *rest))
    samples = corpus_of(tmp_path / "data").train
    assert [Path(file.path).name for file in read] == ["5.jsonl", "9.jsonl"]
    assert "5 records with no response" in caplog.text
    assert samples.fingerprint == corpus_of(tmp_path / "data", cache_folder=str(tmp_path / "cold")).train.fingerprint


@pytest.mark.parametrize("kind", ["txt", "npy"])
def test_a_ranks_file_operations_at_a_start_do_not_grow_with_the_files(tmp_path, cache, monkeypatch, kind):
    monkeypatch.setattr(file_groups, "_CLOCK_TICK_NS", 0)
    monkeypatch.setattr(file_groups, "GROUP_BYTES", 1)
    monkeypatch.setattr("torchtrain.datasets.samples._SCAN", 10)

    def operations(n_files):
        (folder := tmp_path / str(n_files)).mkdir()
        for i in range(n_files):
            np.save(folder / f"{i}.npy", [5 + i] * 50) if kind == "npy" else write(folder / f"{i}.txt", TEXTS[i])
        start = partial(prepare_corpus, DataSection(dataset=str(folder)), tokenizer, ValidationSection(), seq_len=16)
        start = partial(start, default_vocab_size=0, size=2, launch="a launch")
        first = start(rank=0)
        with file_operations(tmp_path) as seen:
            assert start(rank=1).train.fingerprint == first.train.fingerprint
        return len(seen)

    tokenizer = TokenizerSection(path=str(sentencepiece_file()))
    assert 0 < operations(20) == operations(60) < 20


def test_the_next_launch_sees_an_added_file_and_a_node_lists_its_own_disk(tmp_path, cache, monkeypatch):
    def listed(launch):
        with open_cache(None, 1, 2, launch) as shared:
            (source,) = find_sources("data", DataSection(), "data.dataset", shared)
        return [Path(file.path).name for file in source.files]

    monkeypatch.chdir(write(tmp_path / "data" / "a.txt", "a").parents[1])
    assert listed("first") == ["a.txt"]
    write(tmp_path / "data" / "b.txt", "b")
    assert (listed("first"), listed("second")) == (["a.txt"], ["a.txt", "b.txt"])
    monkeypatch.chdir(write(tmp_path / "other node" / "data" / "a.txt", "a").parents[1])
    assert listed("second") == ["a.txt"]


def test_one_ranks_error_is_every_ranks_and_rank_0_logs_what_is_left_out(tmp_path, cache, caplog):
    def find(rank, launch):
        with open_cache(None, rank, 3, launch) as shared:
            return find_sources(str(tmp_path / "data"), DataSection(), "data.dataset", shared)

    for rank in (1, 2):
        with pytest.raises(UserError, match="there is no such file"):
            find(rank, "first")
        write(tmp_path / "data" / "a.jsonl", RECORDS), write(tmp_path / "data" / "b.png", "")
    for rank, is_logged in [(1, True), (2, False), (0, True)]:
        caplog.clear()
        find(rank, "second")
        assert ("b.png" in caplog.text) == is_logged
