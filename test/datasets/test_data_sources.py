"""Which files count as data, with which options, and what is said of the rest."""

import gzip
import shutil
from pathlib import Path

import pytest
from support.data import json_lines, samples_of, texts_of, write

from torchtrain import UserError, load_config
from torchtrain.config import dump_config
from torchtrain.datasets import show_documents


def test_a_folder_gives_its_data_files_in_order_and_nothing_else(tmp_path):
    for name in ["README.md", "readme.txt", "LICENSE", ".hidden.txt", ".git/config", "Thumbs.db", "~$b.csv", "go.py"]:
        write(tmp_path / name, "not data")
    write(tmp_path / "a.TXT", "first")
    write(tmp_path / "b" / "deep.jsonl", '{"text": "second"}')
    write(tmp_path / "c.csv", "text\nthird")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert texts_of(tmp_path) == ["first", "second", "third"]
    assert texts_of(tmp_path / "?.*") == ["first", "third"]


def test_a_folder_of_source_code_is_text_and_the_cache_inside_it_is_not(tmp_path):
    write(tmp_path / "a.py", "pass")
    for _ in range(2):
        assert texts_of(tmp_path, cache_folder=str(tmp_path / "cache")) == ["pass"]


def test_what_is_left_out_is_logged(tmp_path, caplog):
    write(tmp_path / "a.jsonl", json_lines([{"text": "a"}, {"text": " "}, {"text": ""}]))
    write(tmp_path / "notes.md", "c")
    assert texts_of(tmp_path) == ["a"]
    assert all(part in caplog.text for part in ["2 empty records", "notes.md"])


@pytest.mark.parametrize(
    "name", ["Read Me.txt", "README_zh-CN.md", "readme.pt-br.txt", "LICENSE-DATA.txt", "SHA256SUMS", "a.txt.bak"]
)
def test_notes_and_backups_beside_text_are_not_data(tmp_path, name):
    write(tmp_path / name, "not data")
    write(tmp_path / "license_17.txt", "first")
    write(tmp_path / "readme_corpus.txt.gz", gzip.compress(b"second"))
    assert texts_of(tmp_path) == ["first", "second"]


@pytest.mark.parametrize("packed", ["a.txt.gz", "A.TXT.GZ"])
def test_an_archive_beside_its_unpacked_copy_counts_once(tmp_path, caplog, packed):
    write(tmp_path / packed, gzip.compress(b"a"))
    assert texts_of(tmp_path) == ["a"] and not caplog.text
    write(tmp_path / packed[:-3], "a")
    assert texts_of(tmp_path) == ["a"] and packed in caplog.text


def test_a_sources_own_options_beat_the_sections_also_in_a_resolved_config(tmp_path):
    paths = [str(write(tmp_path / name, '{"a": "first", "b": "second"}')) for name in ("1.json", "2.json")]
    given = load_config(None, {"data.dataset": [{"path": paths[0]}, {"path": paths[1], "text_field": "b"}]})
    given = given.replace({"data.text_field": "a", "data.format": "json"})
    data = load_config(write(tmp_path / "again.toml", dump_config(given))).data
    samples = samples_of(data.dataset, text_field=data.text_field)
    assert list(show_documents(samples, 1)) == ["<s>first</s>", "<s>second</s>"]
    assert "format" not in data.dataset[0].model_fields_set


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ({"data.dataset": [{"path": "a", "weight": 2}, "b"]}, "every source a weight"),
        ({"data.dataset": [{"path": "a", "weight": 0}]}, "weight: should be greater than 0"),
        ({"data.dataset": []}, "at least 1 item"),
        ({"data.encoding": "ansii"}, "encoding that Python knows"),
        ({"validation.dataset": "a", "validation.fraction": 0.1}, "both set"),
    ],
)
def test_contradictory_settings_are_refused(overrides, problem):
    with pytest.raises(UserError, match=problem):
        load_config(None, overrides)


@pytest.mark.parametrize("dataset", [".", "**/*", "**/*.*"])
@pytest.mark.parametrize("dump_folder", ["runs/a", "."])
def test_what_runs_wrote_inside_the_data_folder_is_not_data(tmp_path, monkeypatch, dataset, dump_folder):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "runs" / "kept.txt", "a")
    write(tmp_path / "z" / "config.toml", "b")
    stored = Path(__file__).parents[1] / "stored" / "checkpoint-v1"
    shutil.copytree(stored, dump_folder, ignore=shutil.ignore_patterns("text.txt"), dirs_exist_ok=True)
    shutil.copytree(stored / "checkpoint", "saved elsewhere")
    for _ in range(2):
        assert texts_of(dataset, cache_folder="cache") == ["a", "b"]
