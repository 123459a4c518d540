"""Batches depend on the seed, the data and the position alone. Token arrays that count upwards show what was read."""

from collections import Counter
from functools import cache
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import corpus_of, json_lines, new_folder, samples_of, sentencepiece_model, tokens_of, write

from torchtrain import UserError
from torchtrain.datasets import show_documents, train_batches, validation_batches
from torchtrain.datasets.samples import interleave, permute

micro_sizes = st.none() | st.integers(1, 5)


@cache
def counting(start, stop):
    np.save(path := new_folder() / "ids.npy", np.arange(start, stop))
    return str(path)


def rows(micro_batches):
    """(tokens, targets) of each row that has targets."""
    pairs = [
        pair for batch in micro_batches for pair in zip(batch.tokens.tolist(), batch.targets.tolist(), strict=True)
    ]
    return [(tokens, targets) for tokens, targets in pairs if set(targets) != {-100}]


def first_tokens(samples, n, seed=0, start=0):
    steps = train_batches(samples, seed=seed, start=start, global_batch_size=n, micro_batch_size=None, rank=0, size=1)
    return [tokens[0] for tokens, _ in rows(next(steps))]


@given(st.integers(1, 300), st.text(max_size=3))
def test_a_shuffle_is_a_permutation(n, key):
    assert sorted(permute(i, n, key) for i in range(n)) == list(range(n))


def test_a_shuffle_of_a_trillion_tokens_needs_no_table_and_spreads_neighbours_evenly():
    n = 10**12 // 2048
    tenths = Counter(permute(i, n, "key") * 10 // n for i in range(n // 2, n // 2 + 2000))
    assert sorted(tenths) == list(range(10))
    assert all(150 < count < 250 for count in tenths.values())


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(0, 10**15))
def test_each_round_gives_each_source_its_weight_in_order(weights, round_):
    turns = [interleave(round_ * sum(weights) + i, weights) for i in range(sum(weights))]
    for source, weight in enumerate(weights):
        assert [turn for each, turn in turns if each == source] == list(range(round_ * weight, (round_ + 1) * weight))


def test_each_epoch_has_every_sequence_once_in_a_new_order():
    samples = corpus_of(counting(10, 411), seq_len=8).train
    order = first_tokens(samples, 100)
    assert len(samples) == 50
    assert sorted(order[:50]) == sorted(order[50:]) == list(range(10, 410, 8))
    assert len({tuple(order[:50]), tuple(order[50:]), tuple(first_tokens(samples, 50, seed=1))}) == 3


def test_the_order_is_the_one_that_saved_runs_resume_in():
    mix = [{"path": counting(10, 51), "weight": 2}, {"path": counting(100, 501), "weight": 1}]
    samples = corpus_of(mix, seq_len=8).train
    assert first_tokens(samples, 12, seed=7) == [388, 10, 26, 404, 42, 34, 140, 18, 34, 164, 18, 10]
    assert first_tokens(samples, 6, seed=7, start=10**12) == [236, 42, 10, 204, 34, 26]


def test_unshuffled_sequences_are_shifted_and_the_last_is_filled_from_the_start():
    samples = corpus_of(counting(10, 17), seq_len=4, shuffle=False).train
    steps = train_batches(samples, seed=0, start=0, global_batch_size=2, micro_batch_size=None, rank=0, size=1)
    (batch,) = next(steps)
    assert batch.tokens.tolist() == [[10, 11, 12, 13], [14, 15, 16, 10]]
    assert batch.targets.tolist() == [[11, 12, 13, 14], [15, 16, 10, 11]]
    assert (batch.tokens.dtype, batch.targets.dtype, batch.document_starts) == (np.int64, np.int64, None)


@given(st.integers(1, 12), micro_sizes, st.integers(1, 6), st.integers(0, 70))
def test_any_mesh_and_any_restart_see_the_same_batches(batch_size, micro, size, start):
    samples = corpus_of(counting(10, 411), seq_len=8).train
    expected = first_tokens(samples, start + 2 * batch_size)[start:]
    options = {"seed": 0, "start": start, "global_batch_size": batch_size, "micro_batch_size": micro, "size": size}
    ranks = [list(islice(train_batches(samples, rank=rank, **options), 2)) for rank in range(size)]
    assert [tokens[0] for step in (0, 1) for rank in ranks for tokens, _ in rows(rank[step])] == expected
    ((n_batches, (height, _)),) = {(len(step), batch.tokens.shape) for rank in ranks for step in rank for batch in step}
    assert height <= (micro or batch_size)
    assert n_batches * (height - 1) * size < batch_size  # one row fewer would not do


@given(
    st.integers(1, 12), micro_sizes, st.integers(1, 6), st.sampled_from([12, 27, 100]), st.none() | st.integers(1, 3)
)
def test_validation_counts_each_target_once_on_any_mesh(batch_size, micro, size, stop, steps):
    samples = samples_of(counting(10, stop), seq_len=8)

    def targets(size, micro):
        options = {"global_batch_size": batch_size, "micro_batch_size": micro, "steps": steps, "size": size}
        ranks = [list(validation_batches(samples, rank=rank, **options)) for rank in range(size)]
        assert len({tuple(map(len, rank)) for rank in ranks}) == 1
        assert steps is None or len(ranks[0]) <= steps
        return sorted(t for rank in ranks for step in rank for _, row in rows(step) for t in row if t != -100)

    found = targets(size, micro)
    assert found == (list(range(11, stop)) if steps is None else sorted(set(targets(1, None))))


@pytest.mark.parametrize("seq_len", [4, 7])
def test_a_held_out_fraction_of_one_file_is_never_trained_on(seq_len):
    corpus = corpus_of(counting(10, 410), seq_len=seq_len, validation={"fraction": 0.25})
    options = {"seed": 0, "start": 0, "global_batch_size": 200, "micro_batch_size": None, "rank": 0, "size": 1}
    (batch,) = next(train_batches(corpus.train, **options))
    assert {*batch.tokens.flat, *batch.targets.flat} == set(range(10, 310))
    assert tokens_of(corpus.validation) == list(range(310, 410))


def test_a_held_out_fraction_takes_whole_records(tmp_path):
    path = write(tmp_path / "a.jsonl", json_lines({"text": f"record {i:02}"} for i in range(50)))
    corpus = corpus_of(path, validation={"fraction": 0.065})
    assert list(show_documents(corpus.validation, 9)) == [f"<s>record {i}</s>" for i in (47, 48, 49)]
    with pytest.raises(UserError, match=r"validation\.fraction = 1e-06 holds out no targets"):
        corpus_of(path, validation={"fraction": 1e-6})


def test_a_separate_validation_set_leaves_the_tokenizer_and_the_training_data_alone(tmp_path):
    train, other = write(tmp_path / "a.txt", "some words " * 50), write(tmp_path / "b.txt", "other things")
    corpus = corpus_of(train, tokenizer=None, validation={"dataset": str(other)})
    assert corpus.train.fingerprint == corpus_of(train, tokenizer=None).train.fingerprint
    assert list(show_documents(corpus.validation, 9)) == ["<s>other things</s>"]


def test_sources_mix_by_weight_and_each_has_its_own_epochs():
    small, large = counting(10, 51), counting(100, 501)
    samples = corpus_of([{"path": small, "weight": 3}, {"path": large, "weight": 1.0}], seq_len=8).train
    assert Counter(first_tokens(samples, 200)) == dict.fromkeys(range(10, 50, 8), 30) | dict.fromkeys(
        range(100, 500, 8), 1
    )
    assert samples.epochs(200) == [(small, 30), (large, 1)]
    unweighted = corpus_of([small, large], seq_len=8).train
    assert sorted(first_tokens(unweighted, 55)) == [*range(10, 50, 8), *range(100, 500, 8)]
    assert unweighted.fingerprint != samples.fingerprint


@pytest.mark.parametrize("as_array", [False, True])
def test_document_starts_are_the_row_starts_and_the_bos_tokens(tmp_path, as_array):
    texts = [f"document {'number ' * i}" for i in range(9)]
    path = write(tmp_path / "a.jsonl", json_lines({"text": text} for text in texts))
    if as_array:
        np.save(
            path := tmp_path / "a.npy", [token for ids in sentencepiece_model().encode(texts) for token in (1, *ids, 2)]
        )
    samples = corpus_of(path, seq_len=11, mask_documents=True).train
    (batch,) = next(
        train_batches(samples, seed=0, start=0, global_batch_size=21, micro_batch_size=None, rank=1, size=2)
    )
    expected = {*range(0, 11 * 11 + 1, 11), *np.flatnonzero(batch.tokens == 1)}
    assert len(expected) > 12
    assert (batch.document_starts.tolist(), batch.document_starts.dtype) == (sorted(expected), np.int32)
    assert ((batch.targets == -100) == (batch.tokens == 2))[:10].all()
