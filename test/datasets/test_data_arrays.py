"""Token ids made elsewhere are taken as they are, or refused with the reason."""

import numpy as np
import pytest
from support.data import corpus_of, samples_of, tokens_of, write

from torchtrain import UserError

IDS = np.arange(3, 503)
ARRAYS = {
    "nanogpt.bin": lambda path: IDS.astype("<u2").tofile(path),
    "llm-c.bin": lambda path: write(
        path, np.array([20240520, 1, 500] + [0] * 253, "<i4").tobytes() + IDS.astype("<u2").tobytes()
    ),
    "rows.npy": lambda path: np.save(path, IDS.reshape(20, 25)),
    "big-endian.npy": lambda path: np.save(path, IDS.astype(">u4")),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_token_arrays_are_taken_as_they_are(tmp_path, name):
    ARRAYS[name](tmp_path / name)
    assert tokens_of(samples_of(tmp_path / name)) == IDS.tolist()


@pytest.mark.parametrize(
    ("name", "make", "problem"),
    [
        ("a.npy", lambda path: np.save(path, [5, 5, 600]), "token 2 has the id 600, .* 600 tokens. Set tokenizer.path"),
        ("a.npy", lambda path: np.save(path, [5, -100]), "token 1 has the id -100"),
        ("a.npy", lambda path: np.save(path, [1.0]), "holds float64"),
        ("a.npy", lambda path: np.save(path, np.array([[1], [1, 2]], object)), "holds object"),
        ("a.npy", lambda path: np.save(path, IDS) or write(path, path.read_bytes()[:-8]), "truncated"),
        ("a.npy", lambda path: write(path, "words"), "not a NumPy array"),
        ("a.bin", lambda path: write(path, b"\5\0\5\0\5"), "truncated"),
        ("a.bin", lambda path: write(path, b""), "it is empty"),
        ("a.bin.gz", lambda path: write(path, b"\5\0"), "Unpack it"),
    ],
)
def test_a_bad_token_array_is_explained(tmp_path, name, make, problem):
    make(tmp_path / name)
    with pytest.raises(UserError, match=f"{name}.*{problem}"):
        samples_of(tmp_path / name)


def test_raw_ids_need_their_width_and_their_tokenizer(tmp_path):
    IDS.astype("<u4").tofile(path := tmp_path / "a.bin")
    with pytest.raises(UserError, match=r"data\.token_dtype"):
        samples_of(path)
    assert tokens_of(samples_of(path, token_dtype="uint32")) == IDS.tolist()
    with pytest.raises(UserError, match=r"holds token ids\. Set tokenizer\.path"):
        corpus_of(path, tokenizer=None)
