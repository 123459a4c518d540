"""Each format, however it was saved, gives the documents that were written into it, or a message that helps."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import tarfile
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st
from support.data import PROSE, corpus_of, json_lines, new_folder, samples_of, texts_of, write

from torchtrain import UserError
from torchtrain.config.reading import ReadOptions
from torchtrain.datasets.readers import json as json_reader
from torchtrain.datasets.readers.reader import Reader
from torchtrain.datasets.sources.source import DataFile

TEXTS = ["Hello, world.", "Café; déjà vu", 'Two\nlines and a "quote"', "  日本語 🙂"]
RECORDS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return out.getvalue()


def parquet(records, **options):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out, row_group_size=3, **options)
    return out.getvalue()


ROWS = [["id", "text"], *enumerate(TEXTS)]
CLEAN = {
    "a.txt": "\n\n".join(TEXTS) + "\n",
    "a.jsonl": json_lines(RECORDS),
    "a.json": json.dumps(RECORDS, indent=2, ensure_ascii=False) + "\n",
    "a.csv": table(ROWS),
    "a.tsv": table(ROWS, delimiter="\t"),
}
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}
SAVED = {
    "clean": lambda text: text,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank-lines": lambda text: f"\n \n{text}\n\n",
    "no-final-newline": lambda text: text[:-1],
    "ctrl-z": lambda text: text + "\x1a",
}


def expected(name):
    return ["\n\n".join(TEXTS)] if name == "a.txt" else TEXTS


def message(path, **options):
    with pytest.raises(UserError) as error:
        samples_of(path, **options)
    return str(error.value)


def read(path, format, **options):
    """The records' texts as they come, without the cost of tokenising them."""
    return (record.text for record in Reader(ReadOptions(**options)).records(DataFile.at(str(path), format)))


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, name, saved):
    assert texts_of(write(tmp_path / name, SAVED[saved](CLEAN[name]))) == expected(name)


@pytest.mark.parametrize("extension", COMPRESSORS)
@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.csv"])
def test_all_members_of_a_compressed_file_are_read(tmp_path, name, extension):
    content, compress = CLEAN[name].encode(), COMPRESSORS[extension]
    path = write(tmp_path / f"{name}.{extension}".upper(), compress(content[:20]) + compress(content[20:]))
    assert texts_of(path) == expected(name)


@pytest.mark.parametrize("extension", COMPRESSORS)
@pytest.mark.parametrize("place", [0, 2, -1], ids=["magic", "header", "cut"])
def test_a_damaged_later_member_is_not_taken_for_the_end(tmp_path, extension, place):
    first, second = COMPRESSORS[extension](b"one "), bytearray(COMPRESSORS[extension](b"two"))
    second[place:] = b"" if place < 0 else b"\xff" + second[place + 1 :]
    assert "truncated or damaged" in message(write(tmp_path / f"a.txt.{extension}", first + second))


def test_zstd_with_a_long_window_and_skippable_frames_is_read(tmp_path):
    long = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})  # a decoder takes 27 unasked
    frame = long.compress(b"one two") + long.flush()
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0size"  # as pzstd puts before each frame
    assert texts_of(write(tmp_path / "a.txt.zst", skippable + frame)) == ["one two"]


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_a_file_that_unpacks_in_many_steps_is_read_whole(tmp_path, extension):
    text = PROSE[:30_000] + "a b" * 10**6
    assert "".join(read(write(tmp_path / f"a.{extension}", COMPRESSORS[extension](text.encode())), "text")) == text


UNTIDY = {
    "lines-named.json": json_lines(RECORDS),
    "array-named.jsonl": json.dumps(RECORDS),
    "notepad.jsonl.txt": json_lines(RECORDS),
    "capital.jsonl": json_lines({"Text": text} for text in TEXTS),
    "content.jsonl": json_lines({"content": text} for text in TEXTS),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "wrapped-tight.json": '{"Data": [\n' + ",\n".join(map(json.dumps, RECORDS)) + "\n]}",
    "nan.json": json.dumps([record | {"score": float("nan")} for record in RECORDS]),
    "joined.json": json.dumps(RECORDS[:1]) + "\ufeff" + json.dumps(RECORDS[1:]),
    "from-jq.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "joined.jsonl": json_lines(RECORDS[:1]) + "\ufeff" + json_lines(RECORDS[1:2])[:-1] + json_lines(RECORDS[2:]),
    "commas.jsonl": json_lines(RECORDS).replace("}\n", "},\n"),
    "semicolon.csv": table(ROWS, delimiter=";"),
    "tabs.csv": table(ROWS, delimiter="\t"),
    "excel-hint.csv": "sep=;\n" + table(ROWS, delimiter=";"),
    "title.csv": "Export of 3 May,\n,\n" + table([["ID", " Text "], *ROWS[1:]]),
    "title-like-a-header.csv": "Content;\n\n" + table(ROWS, delimiter=";"),
    "pandas.json": json.dumps({"id": dict(enumerate(range(4))), "text": dict(enumerate(TEXTS))}),
    "pandas-index.json": json.dumps(dict(enumerate(RECORDS)), indent=1),
    "pandas-split.json": json.dumps({"columns": ROWS[0], "index": [0, 1, 2, 3], "data": ROWS[1:]}),
    "empty-rows-and-columns.csv": table([*(["", *row, "", ""] for row in ROWS), [""] * 5]),
    "joined.csv": table(ROWS[:3]) + table(ROWS[:1] + ROWS[3:]),
    "padded.csv": "".join(f"{i}, {table([[text]], quoting=csv.QUOTE_ALL)}" for i, text in ROWS),
    "one-column.csv": table([row[1:] for row in ROWS], delimiter=";"),
    "fenced.csv": f"```csv\n{table(ROWS)}```\n\n",
    "fenced-column.csv": f"~~~\n{table(row[1:] for row in ROWS)}~~~",
    "a.parquet": parquet(RECORDS),
    "a.parquet.gz": gzip.compress(parquet(RECORDS)),
    "bytes.parquet": parquet([{"text": text.encode()} for text in TEXTS]),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_files_give_the_same_documents(tmp_path, name):
    assert texts_of(write(tmp_path / name, UNTIDY[name])) == TEXTS


def test_lines_above_a_header_are_counted(tmp_path, caplog):
    assert texts_of(write(tmp_path / "a.csv", "sep=;\n;\nid;text\n1;a\n")) == ["a"]
    assert texts_of(write(tmp_path / "b.csv", "text\n\nyes, text, too\nb\n")) == ["yes, text, too", "b"]
    assert not caplog.text
    assert texts_of(write(tmp_path / "c.csv", "Tickets\nExported on May 3, 2024\nid,text\n1,a\n")) == ["a"]
    assert "left out 2 lines above a table's header" in caplog.text


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("1,one\n2,two\n3,content\n4,four\n", "'1', 'one'"),
        ("body,kind\nHello,text\nA cat,image\nBye,text\n", "'body', 'kind'"),
    ],
)
def test_a_row_with_a_cell_like_a_fields_name_is_no_header(tmp_path, content, names):
    assert f"line 1: there is no obvious text field among {names}" in message(write(tmp_path / "a.csv", content))


def test_a_fence_ends_only_a_table_that_a_fence_opened(tmp_path, caplog):
    assert texts_of(write(tmp_path / "a.csv", "text\na\n```\nb\n")) == ["a", "```", "b"]
    assert texts_of(write(tmp_path / "b.csv", '```\ntext\n"a\n```\nb"\n```\n')) == ["a\n```\nb"]
    assert not caplog.text
    assert "line 6: text follows the Markdown fence" in message(
        write(tmp_path / "c.csv", "```\ntext\na\n```\n\nEnjoy!")
    )


def test_a_quote_in_unquoted_tsv_is_text(tmp_path):
    path = write(tmp_path / "a.tsv", 'text\tid\n"Hello" she said\t1\n"Unclosed\t2\nsix "inches\t3\n')
    assert texts_of(path) == ['"Hello" she said', '"Unclosed', 'six "inches']


@pytest.mark.parametrize(
    "texts", [['"It began', "well", 'and ended."'], ['"Open', "to the end"], ['7 5"', '"a', 'b"', 'c"d']]
)
def test_stray_quotes_in_tsv_join_no_rows(tmp_path, texts):
    content = "id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts))
    assert texts_of(write(tmp_path / "a.tsv", content)) == texts


def test_a_key_says_whether_cells_are_quoted(tmp_path, caplog):
    path = write(tmp_path / "a.tsv", 'id\ttext\n1\t"a\n2\tb"\n3\t"c"\n')
    assert texts_of(path, quoted_cells=True) == ["a\n2\tb", "c"]
    assert texts_of(path, quoted_cells=False) == ['"a', 'b"', '"c"']
    assert texts_of(write(tmp_path / "code.tsv", table([ROWS[0], [1, "if a:\n\tb"]], delimiter="\t"))) == ["if a:\n\tb"]
    assert not caplog.text
    assert texts_of(path) == ['"a', 'b"', "c"]
    assert "in 2 records, a quote is taken as text" in caplog.text


def test_skipping_rows_with_open_quotes_keeps_the_rest(tmp_path, caplog):
    path = write(tmp_path / "a.csv", "id,text\n" + '7 5","b\n' * 1000 + "1,good\n")
    assert texts_of(path, skip_bad_records=True) == ["good"]
    assert "skipped 1,000 bad records" in caplog.text


def test_a_cell_may_be_very_long(tmp_path):
    text = PROSE[:1000].strip() * 150
    assert texts_of(write(tmp_path / "a.csv", table([["id", "text"], [1, text]]))) == [text]


def test_keys_settle_what_is_ambiguous(tmp_path):
    assert texts_of(write(tmp_path / "a.txt", "déjà “vu”".encode("cp1252")), encoding="cp1252") == ["déjà “vu”"]
    assert texts_of(write(tmp_path / "a.csv", "title,Body\na,b\n"), text_field="body") == ["b"]
    assert texts_of(write(tmp_path / "a.json", '{"a": {"b": "c"}, "text": "d"}'), text_field="a.b") == ["c"]
    assert texts_of(write(tmp_path / "b.txt", "日本語".encode("utf-16-le")), encoding="utf-16-le") == ["日本語"]
    assert texts_of(write(tmp_path / "marked.txt", "déjà".encode("utf-8-sig")), encoding="cp1252") == ["déjà"]
    assert texts_of(write(tmp_path / "c.txt", GOOD), format="text") == [GOOD.strip()]
    assert texts_of(write(tmp_path / "a.log", json_lines(RECORDS)), format="json") == TEXTS


words = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\x1a\ufeff"), max_size=40).map("x{}x".format)


@given(st.lists(words, min_size=1, max_size=8), st.sampled_from([None, 0, 2]), st.booleans())
def test_json_is_read_as_written(texts, indent, as_lines):
    records = [{"n": 10**30, "text": text} for text in texts]
    content = json_lines(records) if as_lines else json.dumps(records, indent=indent)
    assert list(read(write(new_folder() / "a.json", content), "json")) == texts


@pytest.mark.slow
def test_an_array_too_large_to_hold_gives_its_records_as_they_come(tmp_path):
    text = 'a "b"\n' + "déjà vu " * 2**17
    record = gzip.compress(json.dumps({"n": 10**30, "text": text}, ensure_ascii=False).encode() + b",")
    start = gzip.compress(b"[") + record * 70
    end = b'{"text": "a", "text": "b"}, {"m": {"a": [1]}, "m": {"a": [1]}, "text": "last"}]'
    whole = read(write(tmp_path / "a.json.gz", start + gzip.compress(end)), "json", skip_bad_records=True)
    assert [each if each != text else "same" for each in whole] == ["same"] * 70 + ["last"]
    texts = read(write(tmp_path / "cut.json.gz", start), "json")
    assert all(next(texts) == text for _ in range(70))
    with pytest.raises(UserError, match="truncated JSON"):
        next(texts)


@given(st.lists(words, min_size=1, max_size=8), st.sampled_from(",;\t|"), st.sampled_from([0, csv.QUOTE_ALL]))
def test_csv_is_read_as_written(texts, delimiter, quoting):
    content = table([["id", "text"], *enumerate(texts)], delimiter=delimiter, quoting=quoting)
    assert texts_of(write(new_folder() / "a.csv", content.encode("utf-8-sig") + b"\n" * 400)) == texts


@pytest.mark.parametrize("word", ["ab", "ab \n", " \n\n"])
def test_a_long_text_comes_in_pieces_that_join_to_it(tmp_path, word):
    text = f"x{word * 2**20}x"
    pieces = list(read(write(tmp_path / "a.txt", f"\n\n{text}\n\n"), "text"))
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= 4096


GOOD = '{"text": "good"}\n'
BAD_RECORDS = {
    "broken.jsonl": (GOOD + '{"text": "unclosed\n' + GOOD, "line 2: broken JSON"),
    "comment.jsonl": ("# by hand\n" + GOOD * 2, "line 1: broken JSON (Expecting value at '# by hand')"),
    "first.jsonl": ('{"text": \n' + GOOD * 2, "line 1: broken JSON"),
    "one-line.json": ('[{"text": "good"}, {"text": 5}, {"text": "good"}]', "record 2: text is 5"),
    "null.jsonl": (GOOD * 2 + '{"text": null}', "line 3: text is null"),
    "missing.jsonl": (GOOD + '{"body": "b"}\n' + GOOD, "line 2: there is no field 'text'"),
    "twice.jsonl": (GOOD + '{"text": "a", "text": "b"}\n' + GOOD, "line 2: the field 'text' has two values"),
    "surrogate.jsonl": (GOOD + '{"text": "\\ud83d"}\n' + GOOD, "line 2: the text has half a surrogate pair"),
    "latin.jsonl": ((GOOD + '{"text": "é"}\n' + GOOD).encode("cp1252"), "line 2: the text is not valid UTF-8"),
    "deeper.jsonl": (GOOD + "[" * 10**6 + "\n" + GOOD, "line 2: the record is nested too deep"),
    "ragged.csv": ("id,text\n1,good\n2,one, two\n3,good\n", "line 3: the row has 3 cells and the header 2"),
    "spilt.csv": ("text,\ngood,\none, two,\ngood,\n", "line 3: the row has 3 cells and the header 2"),
    "quote.csv": ('id,text\n1,"unclosed\n2,good\n3,good\n', "line 2: a quote is not closed"),
    "null.parquet": (parquet([{"text": "good"}, {"text": None}, {"text": "good"}]), "row 2: text is null"),
}


@pytest.mark.parametrize("name", BAD_RECORDS)
def test_a_bad_record_is_named_or_else_skipped_and_counted(tmp_path, caplog, name):
    content, problem = BAD_RECORDS[name]
    path = write(tmp_path / name, content)
    assert all(part in message(path) for part in [str(path), problem, "data.skip_bad_records"])
    for _ in ("building", "from the cache"):
        caplog.clear()
        assert texts_of(path, skip_bad_records=True) == ["good", "good"]
        assert "skipped 1 bad record." in caplog.text


def test_a_parquet_value_that_python_cannot_hold_is_explained(tmp_path):
    meta = pyarrow.array([{"body": "a", "day": 10**8}], pyarrow.struct([("body", "string"), ("day", "date32")]))
    pyarrow.parquet.write_table(pyarrow.table({"meta": meta}), tmp_path / "a.parquet")
    assert "a.parquet: a value has no counterpart" in message(tmp_path / "a.parquet", text_field="meta.body")


def test_a_text_file_loses_only_its_bad_lines(tmp_path):
    path = write(tmp_path / "a.txt", "one\ndéjà\nthree".encode("cp1252"))
    assert "line 2: the text is not valid UTF-8. Set data.encoding" in message(path)
    assert texts_of(path, skip_bad_records=True) == ["one\nthree"]


BAD_FILES = {
    **{f"cut.txt.{name}": (compress(PROSE.encode())[:-9], "truncated") for name, compress in COMPRESSORS.items()},
    "cut.json": ('[{"text": "a"},', "truncated"),
    "broken.json": ('[\n {"text": "good"},\n {"text": oops}\n]', "line 3: broken JSON"),
    "fenced.jsonl": (f"```jsonl\n{GOOD}```", "broken JSON (Expecting value at '```jsonl')"),
    "unpacked.jsonl.gz": (GOOD, "Not a gzipped file"),
    "packed.jsonl": (gzip.compress(GOOD.encode(), mtime=0), "binary file"),
    "no-mark.csv": (CLEAN["a.csv"].encode("utf-16-le"), "UTF-16 with no byte-order mark"),
    "cut.parquet": (parquet(RECORDS)[:-9], "truncated"),
    "flipped.parquet": (
        parquet(RECORDS, compression="none", write_page_checksum=True).replace(b"Hello", b"Jello"),
        "checksum",
    ),
    "noise.txt": (random.Random(0).randbytes(5000), "binary file"),
    "sheet.csv": (b"PK\x03\x04\x14\0\0\0\x08\0 and so on", "Office file"),
    "pointer.parquet": (LFS, "git lfs pull"),
    "pointer.txt": (LFS, "git lfs pull"),
    "fields.jsonl": ('{"title": "a", "body": "b"}', "'title', 'body'. Set data.text_field"),
    "fields.csv": ("Report\ntitle;body\na;b", "line 2: there is no obvious text field among 'title', 'body'"),
    "turns.json": ('[{"role": "user", "content": "a"}]', "no obvious text field"),
    "records.gz": (gzip.compress(json_lines(RECORDS).encode()), "Set data.format"),
    "array.txt": (json.dumps([{"text": "a"}], indent=1), "Set data.format"),
    "commas.txt": (CLEAN["a.csv"], "Set data.format"),
    "corpus.tar.gz": (gzip.compress(tarfile.TarInfo("a.txt").tobuf()), "such as an archive"),
    "unicode-text.txt": (CLEAN["a.tsv"].encode("utf-16"), "Set data.format"),
    "twice.csv": ("text,text\na,b", "two columns are named 'text'"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_or_else_skipped_and_counted(tmp_path, caplog, name):
    content, problem = BAD_FILES[name]
    path = write(tmp_path / name, content)
    write(tmp_path / "z.txt", "last")
    assert str(path) in message(tmp_path)
    assert problem in message(tmp_path)
    assert texts_of(tmp_path, skip_bad_records=True)[-1] == "last"
    assert "skipped" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", 'text\n"')]
)
def test_a_record_beyond_the_limit_is_refused(tmp_path, name, start):
    endless = gzip.compress(start.encode()) + gzip.compress(b"a" * 2**20) * 10_000
    assert "more than 67,108,864 characters" in message(write(tmp_path / f"{name}.gz", endless))


def test_missing_empty_and_short_data_are_explained(tmp_path):
    short = write(tmp_path / "short.txt", "a few words")
    assert f"Did you mean {short}?" in message(tmp_path / "shrot.txt")
    assert "no such file" in message("no-such-folder/train.jsonl")
    assert "has no data files" in message(write(tmp_path / "only" / "README.md", "a").parent)
    assert "it is empty" in message(write(tmp_path / "empty.csv", ""))
    with pytest.raises(UserError, match="no targets"):
        corpus_of(tmp_path / "empty.csv", tokenizer=None)
    os.mkfifo(tmp_path / "pipe")
    assert "is a pipe" in message(tmp_path / "pipe")
    assert "data.cache_folder" in message(short, cache_folder=str(short))
    with pytest.raises(UserError, match=r"short\.txt has .* less than one sequence of 64.* training\.seq_len"):
        corpus_of(short, seq_len=64)


def test_a_streamed_array_of_long_texts_is_not_held_whole(monkeypatch):
    monkeypatch.setattr(json_reader, "MAX_RECORD_CHARS", 20_000)
    monkeypatch.setattr(json_reader, "_BLOCK_CHARS", 10_007)
    record = {"text": 'a "quoted" word\\' * 500}
    text = io.StringIO(json.dumps([record] * 100))
    tracemalloc.start()
    try:
        n_right = sum(each == record for each in json_reader.read_json(text, None))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert n_right == 100 and peak < len(text.getvalue()) / 4
