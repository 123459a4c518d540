"""What a file's name says about it."""

import os
import re

from torchtrain.addresses import without_query

_FORMATS = {
    "text": ("txt", "text"),
    "json": ("json", "jsonl", "ndjson", "jsonlines"),
    "csv": ("csv", "tsv", "tab"),
    "parquet": ("parquet", "pq"),
    "arrow": ("arrow",),
    "tokens": ("npy", "bin"),
}
_BY_EXTENSION = {extension: name for name, extensions in _FORMATS.items() for extension in extensions}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
# What may follow README or LICENSE: a language, a licence's name, or what it covers. license_plates.txt is data.
_QUALIFIER = (
    r"[a-z]{2}|hans|hant|eng|english|first|mit|apache|bsd|[al]?gpl|mpl|odc|odbl|"
    r"data|dataset|code|models?|agreement|terms|notice|info|third|party"
)
_NOTICE = r"(read[ _-]?me|licen[cs]e)"
_PAGE = r"(\.(md|txt|rst|html|pdf))?"
_BESIDE_DATA = re.compile(
    rf"{_NOTICE}([ ._-]({_QUALIFIER}))*{_PAGE}"
    r"|.*\.(licen[cs]e|md5|sha256|bak)"
    r"|(copying|notice|citation|(md5|sha\d+|check)sums?)(\.(md|txt|rst|cff))?"
    r"|thumbs\.db|desktop\.ini|~\$.*|.*~|.*:zone\.identifier|_success|dataset_(infos?|dict)\.json|\..*"
)
_PRIVATE = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)([_.-].*)?|authorized_keys|known_hosts|kaggle\.json|env\.(local|dev|prod\w*|sh)"
    r"|(credentials|secrets?|client_secret.*|service.account.*|passwords?|(api|secret|private).?keys?|(hf_)?token)"
    r"(\.(txt|json|ya?ml|toml|ini|cfg|conf|sh))?"
    r"|.*\.(pem|key|p12|pfx|ppk|jks|keystore|kdbx|env|envrc|out|err|log(\.[\d-]+)?)"
)
_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval|evaluation"}


def unpacked(path: str) -> str:
    return _COMPRESSED.sub("", path)


def format_of(path: str) -> str | None:
    """None for an extension that is not a data format's."""
    extensions = unpacked(_base_name(path)).split(".")[1:]
    if len(extensions) > 1 and extensions[-1] == "txt" and _BY_EXTENSION.get(extensions[-2]) in ("json", "csv"):
        extensions.pop()  # Notepad adds it
    return _BY_EXTENSION.get(extensions[-1]) if extensions else None


def is_beside_data(path: str) -> bool:
    """A README, a licence, or something that a system or an editor left behind."""
    return bool(_BESIDE_DATA.fullmatch(_base_name(path)))


def is_private(path: str) -> bool:
    """A key, a file of credentials or of environment variables, or a job's log. A model would learn its secrets."""
    return bool(_PRIVATE.fullmatch(unpacked(_base_name(path))))


def _base_name(path: str) -> str:
    return os.path.basename(without_query(path)).lower()


def splits_in(name: str) -> list[str]:
    """Those of train, validation and test that the name has a word for."""
    return [split for split, words in _SPLITS.items() if re.search(f"(?<![a-z])({words})(?![a-z])", name.lower())]


def without_split(name: str) -> str:
    """What the names of one data set's splits have in common: `wiki` of wiki.train.txt and of wiki.test-01.txt."""
    words = re.findall("[a-z]+", unpacked(name.lower()))
    return " ".join(word for word in words if not splits_in(word) and word not in _BY_EXTENSION)


def split_of(name: str) -> str | None:
    return next(iter(splits_in(name)), None)
