"""Knows what counts as a secret, and keeps secrets out of whatever is shown, stored or sent to a model."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import msgspec
from msgspec.structs import replace

T = TypeVar("T")

MARK = "[redacted]"
SHORTEST = 8

_SECRET_NAME = (
    r"(?i)SECRET|PASSW|PASSPHRASE|CREDENTIAL|(TOKENS?|APIKEY|AUTH|AUTHORIZATION|COOKIES?|WEBHOOK)(_|$)"
    r"|(^|_)(KEYS?|PASS|PAT|JWT|DSN)(_|$)|_PWD$|^OTEL_\w+_HEADERS$"
)
_TOKEN = r"\b(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|hf_|npm_|pypi-)[\w-]{20,}"
_SECRET_VALUE = rf"://[^/\s:@]*:[^/\s@]+@|https?://[^/\s:@]{{16,}}@|PRIVATE KEY-----|{_TOKEN}"
# A password in a URL, or a token that stands in the place of the user's name.
_IN_URL = r"""://(?:[^/\s:@"'`]{0,200}:([^/\s@"'`]{8,500})|((?=[A-Za-z_-]{0,200}\d)[\w-]{20,500}))@"""
_OPEN_URL = r"://[^/\s@]{0,701}\Z"
_NO_SECRET = (
    r"[a-z]{1,14}|[A-Z][a-z]{1,13}|[A-Z]{1,14}|(.)\1+|\[redacted\]"  # A plain word.
    r"|\$[A-Za-z_]+|[$#%]?\{.*\}|\$\(.*\)|%\(\w+\)s|<.*>"  # A template.
    r"|(?i:(?:sk-)?(?:lm-studio|llama-?cpp|no[-_]?(?:key|token)[\w-]*|not[-_](?:needed|required|used|set)"
    r"|change[-_]?(?:me|it)|(?:your|my|dummy|example)[-_](?:api[-_])?(?:key|token|password|secret)(?:[-_]here)?"
    r"|x{3,}))"
)


def looks_secret(name: str, value: str) -> bool:
    """Tell whether an environment variable seems to hold a secret, by its name or its value."""
    if setting := re.fullmatch(r"GIT_CONFIG_(KEY|VALUE)_\d+", name):
        is_value = setting[1] == "VALUE"
        return is_value and bool(re.search(_SECRET_VALUE, value) or "authorization:" in value.lower())
    is_folder = name in ("PATH", "HOME", "PWD", "OLDPWD")
    return not is_folder and bool(re.search(_SECRET_NAME, name) or re.search(_SECRET_VALUE, value))


def secrets_in(environ: Mapping[str, str]) -> Iterator[str]:
    """Yield the secrets of an environment. Of a URL, only the password is one."""
    for name, value in environ.items():
        if len(value) < SHORTEST or not looks_secret(name, value):
            continue
        if passwords := re.findall(r"://(?:[^/\s:@]*:)?([^/\s@]+)@", value):
            yield from passwords
        else:
            yield value.strip()
            yield from re.findall(_TOKEN, value)
            yield from re.findall(r"=\s*([^,]*[^,\s])", value) if name.startswith("OTEL_") else ()
            yield from re.findall(r"(?i)(?:bearer|basic|token) (\S+)", value)
            yield from re.findall(r"(?m)^[\w+/=]{20,}", value)  # A search shows a private key line by line.


class Redactor:
    """Call it with a text to get that without any secret. The methods do the same for other values."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._keys: list[str] = []
        self._learning = threading.Lock()
        self.learn(keys)

    def learn(self, keys: Iterable[str]) -> None:
        """Hide these too from now on, as after a login or a refreshed token. Any thread may call it."""
        with self._learning:
            # Longest first, since one key may contain another.
            self._keys = sorted({*self._keys, *filter(_is_secret, keys)}, key=len, reverse=True)
            self.known = [key.encode(errors="replace") for key in self._keys]
            self._in_json = [msgspec.json.encode(key.decode())[1:-1] for key in self.known]

    def __call__(self, text: str) -> str:
        for key in self._keys:
            text = text.replace(key, MARK)
        return re.sub(_IN_URL, _without_password, text) if "@" in text and "://" in text else text

    def data(self, data: bytes) -> bytes:
        for key in self.known:
            data = data.replace(key, MARK.encode())
        if b"@" in data and b"://" in data:
            return re.sub(_IN_URL, _without_password, data.decode("latin-1")).encode("latin-1")
        return data

    def value(self, value: T) -> T:
        """Redact a text, or a struct, list or dict with texts at any depth. A clean value stays itself."""
        with contextlib.suppress(TypeError, ValueError, RecursionError):  # Encoding is quicker than a walk.
            encoded = msgspec.json.encode(value)
            has_url = b"@" in encoded and b"://" in encoded and re.search(_IN_URL.encode(), encoded)
            if not (has_url or any(map(encoded.__contains__, self._in_json))):
                return value
        return cast("T", self._walk(value))

    def unfinished(self, text: str) -> int:
        """Return the length of the longest end of a text that may be the start of a secret."""
        url = re.search(_OPEN_URL, text[-710:]) if "://" in text else None
        longest = len(url[0]) if url else text.endswith(":") + 2 * text.endswith(":/")
        for key in self._keys:
            at = text.find(key[0], max(len(text) - len(key) + 1, 0))
            while at >= 0 and not key.startswith(text[at:]):
                at = text.find(key[0], at + 1)
            longest = max(longest, len(text) - at if at >= 0 else 0)
        return longest

    def _walk(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, str):
            return self(value)
        if not value or depth > 100:  # Only a model's own arguments can be nested so deeply.
            return value
        if isinstance(value, msgspec.Struct):
            fields = {name: self._walk(getattr(value, name), depth + 1) for name in value.__struct_fields__}
            return replace(value, **fields)
        if isinstance(value, dict):
            return {self._walk(key): self._walk(each, depth + 1) for key, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)([self._walk(each, depth + 1) for each in value])
        return value


class RedactedStream:
    """Redacts a text that arrives in pieces, by holding back an end that may be the start of a secret.

    Three characters or fewer are passed on at once, since most words end as some key starts.
    """

    def __init__(self, redact: Redactor) -> None:
        self._redact = redact
        self._tail = ""  # The possible start of a secret.
        self._passed = 0  # How much of it has been passed on.

    def feed(self, piece: str) -> str:
        raw = self._tail + piece
        text = self._redact(raw)
        start = self._passed if text.startswith(raw[: self._passed]) else 0
        self._tail = text[len(text) - self._redact.unfinished(text) :]
        held = len(text) - len(self._tail)
        is_in_a_word = text[held - 1 : held].isalnum() if held else bool(start)
        end = max(len(text) if len(self._tail) <= 3 and is_in_a_word else held, start)
        self._passed = end - held
        return text[start:end]

    def flush(self) -> str:
        rest, self._tail, self._passed = self._tail[self._passed :], "", 0
        return rest


def _without_password(found: re.Match[str]) -> str:
    secret = found[1] or found[2]
    return found[0][: -len(secret) - 1] + f"{MARK}@" if _is_secret(secret) else found[0]


def _is_secret(key: str) -> bool:
    """Tell a real key from a stand-in such as ``x`` or ``ollama``, which to hide would only garble text."""
    return len(key) >= SHORTEST and not re.fullmatch(_NO_SECRET, key)


NO_KEYS = Redactor()
