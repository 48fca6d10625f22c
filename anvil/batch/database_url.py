"""Checks the URL of ``--database``, and keeps its password out of messages and commands."""

from __future__ import annotations

import os
import re
from urllib.parse import quote, unquote

import anvil

_FORM = "postgresql://USER:PASSWORD@HOST:PORT/NAME"


def checked_url(url: str) -> str:
    """No error quotes the URL. ``PGPASSWORD`` moves into it, so that no job's command inherits that."""
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower() not in ("postgresql", "postgres", "postgresql+psycopg"):
        raise anvil.UsageError(f"--database takes a URL of the form {_FORM}.")
    if not re.fullmatch(r"([^@/?]*@)?(\[[^]@]*\]|[^@/?:]*)(:\d{1,5})?(/[^@?]*)?(\?[^@]*)?", rest):
        raise anvil.UsageError(
            f"--database is not of the form {_FORM}. In a password, write @ as %40, / as %2F and ? as %3F."
        )
    url = f"postgresql+psycopg://{rest}"
    if (password := os.environ.pop("PGPASSWORD", None)) and not _passwords(url):
        url += f"{'&' if '?' in url else '?'}password={quote(password, safe='')}"
    return url


def without_password(text: str, url: str) -> str:
    for password in _passwords(url):
        text = text.replace(password, "***")
    return text


def environ_without(url: str) -> dict[str, str]:
    """For workers and their commands: less any variable that holds the URL."""
    secrets = [form for each in _passwords(url) for form in (f":{each}@", f"password={each}")]
    return {
        name: value for name, value in os.environ.items() if not any(secret in value for secret in secrets)
    }


def _passwords(url: str) -> list[str]:
    """As written and as meant, the longest first."""
    written = re.findall(r"://[^@/:]*:([^@]+)@", url) + re.findall(r"[?&]password=([^&]+)", url)
    return sorted({*written, *map(unquote, written)}, key=len, reverse=True)
