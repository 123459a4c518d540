"""Records that are tokenised already."""

import json

import numpy as np
import pytest
from support.data import (
    corpus_of,
    json_lines,
    samples_of,
    target_ids,
    write,
)

from torchtrain import UserError


def test_token_ids_train_as_they_are(tmp_path, caplog):
    records = [
        {"input_ids": [9, 8, 7, 0], "labels": [-100, -100, 7, 0], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [6, 5], "labels": [-100, -100]},
        {"input_ids": [1.0, 20.0, 30.0], "completion_mask": [0, 1, 1]},
    ]
    path = write(tmp_path / "a.jsonl", json_lines(records))
    window = samples_of(path).streams[0].read(0, 99)
    assert window.tokens.tolist() == [9, 8, 7, 1, 20, 30]
    assert window.is_target.tolist() == [False, False, True, False, True, True]
    assert window.opens.nonzero()[0].tolist() == [0, 3]
    assert "left out 1 record whose labels" in caplog.text
    with pytest.raises(UserError, match=r"holds token ids\. Set tokenizer\.path"):
        corpus_of(path, tokenizer=None)


@pytest.mark.parametrize(
    ("fields", "documents"),
    [
        ({"weight": 0}, []),
        ({"seq_lengths": [2, 2]}, [[5, 6], [7, 8]]),
        ({"position_ids": [0, 1, 0, 1]}, [[5, 6], [7, 8]]),
        ({"attention_mask": [1, 1, 2, 2]}, [[5, 6], [7, 8]]),
        ({"seq_lengths": [2, 2], "labels": [-100, -100, 7, 8]}, [[7, 8]]),
        ({"position_ids": [0, 0, 1, 2], "attention_mask": [0, 1, 1, 1], "seq_lengths": [3]}, [[6, 7, 8]]),
    ],
)
def test_each_example_that_is_packed_into_token_ids_is_a_document(tmp_path, fields, documents):
    path = write(tmp_path / "a.jsonl", json_lines([{"input_ids": [8, 9]}, {"input_ids": [5, 6, 7, 8], **fields}]))
    window = samples_of(path).streams[0].read(0, 99)
    found = np.split(window.tokens, window.opens.nonzero()[0][1:])
    assert [ids.tolist() for ids in found] == [[8, 9], *documents]


def test_packed_examples_do_not_predict_each_other(tmp_path):
    path = write(tmp_path / "a.jsonl", json.dumps({"input_ids": [5, 6, 7, 8, 9], "seq_lengths": [3, 2]}))
    assert sorted(target_ids(samples_of(path))) == [6, 7, 9]
