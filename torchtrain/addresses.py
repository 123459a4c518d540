"""The parts of an address that may be secret: its login and its query. They go to its server and nowhere else."""

import os
import re
from typing import Any

_MASK = "***"
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# A Path leaves one slash of the two. A password may hold any character, and a port is no password. On the web, a token
# may stand alone in the user's place; elsewhere that is a name, as in abfs://container@account.
_PASSWORD = r"""[^/\s:@\[]*:(?!\d+(?![^/?\s]*@)(?:[/?\s'",.:)]|$))\S.*?@(?![^/?\s]*@)"""
_LOGIN = re.compile(rf"(\w://?){_PASSWORD}|(https?://?)[^/?\s]+@", re.IGNORECASE)
# Except on the web, a question mark with no `name=` after it is a glob's.
_QUERY = re.compile(r"(https?:/[^\s?]*)\?|\?(?=[\w.%-]+=)", re.IGNORECASE)
_QUERY_IN_TEXT = re.compile(rf"""(?:{_QUERY.pattern})\S*[^\s'",.:;)\]}}]""", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r".*_(TOKEN|KEY|PASSWORD|SECRET)")
_SHORTEST_SECRET = 8  # a shorter value would be found in ordinary words


def without_query(name: str) -> str:
    """A path on a disk has none."""
    if not _SCHEME.match(name):
        return name
    login = _LOGIN.search(name)
    if name.lower().startswith("http"):
        at = name.find("?", login.end() if login else 0)
        return name if at < 0 else name[:at]
    query = _QUERY.search(name, login.end() if login else 0)
    return name[: query.start()] if query else name


def masked(name: str) -> str:
    """An address as it may be written down: `https://***@host/a.txt?***`. Any other name stays as it is."""
    if not _SCHEME.match(name):
        return name
    place = without_query(name)
    return _mask_logins(place) + (f"?{_MASK}" if place != name else "")


def is_masked(name: str) -> bool:
    return bool(_SCHEME.match(name)) and (f"://{_MASK}@" in name or name.endswith(f"?{_MASK}"))


def masked_values(value: Any) -> Any:
    """Tables and lists, with each address in them masked."""
    if isinstance(value, dict):
        return {key: masked_values(each) for key, each in value.items()}
    if isinstance(value, list):
        return [masked_values(each) for each in value]
    return masked(value) if isinstance(value, str) else value


def masked_text(text: str) -> str:
    """A message without the secrets of the addresses in it, or of the environment, which a client's words may quote."""
    for name, value in list(os.environ.items()):
        if _SECRET_VARIABLE.fullmatch(name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), _MASK)
    return _QUERY_IN_TEXT.sub(rf"\1?{_MASK}", _mask_logins(text)) if ":/" in text else text


def _mask_logins(text: str) -> str:
    return _LOGIN.sub(rf"\1\2{_MASK}@", text)
