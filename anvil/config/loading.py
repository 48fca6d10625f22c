"""Fills in the settings: arguments over the environment over ``config.yaml``."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec

from anvil.config.settings import (
    DEFAULTS,
    SETTINGS,
    McpServer,
    PriceSettings,
    ProviderSettings,
    Section,
    Settings,
)
from anvil.config.yaml_file import load_yaml
from anvil.core.errors import AnvilError, ConfigError, UsageError
from anvil.core.tool import PermissionMode

S = TypeVar("S", bound=Section)

MAX_CONFIG_BYTES = 256 * 1024

_NO_BREAK_SPACE = (
    r"^[ -]*+(?:[\w-]++ *+: *+|[\w-]++(?=[\xa0\u202f]:))?[\xa0\u202f]"  # In the indent, or by a key.
)
_NAMED_ENTRIES: dict[str, type[Section]] = {
    "providers": ProviderSettings,
    "prices": PriceSettings,
    "mcp_servers": McpServer,
}
_MODES = {mode.lower(): mode for mode in get_args(PermissionMode)}
_WORDS_FOR_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}  # YAML 1.2 reads them as text.


def load_settings(arguments: Mapping[str, object], environ: Mapping[str, str], file: Path | None) -> Settings:
    """A None counts as not set. Each source is checked alone, so that an error can say where it lies."""
    values = _check(_read(file), file.parent, ConfigError, f"{file}: ") if file else {}
    for key, setting in SETTINGS.items():
        variable = f"ANVIL_{key.upper()}"
        if setting.from_environment and (text := environ.get(variable, "").strip()):
            values |= _check({key: text}, Path(), ConfigError, f"{variable}: ")
    given = _check(arguments, Path(), UsageError, "")
    for key in {"deny", "ask", "sandbox_hide"} & values.keys() & given.keys():  # A flag lifts no restriction.
        given[key] = tuple(dict.fromkeys((*values[key], *given[key])))
    settings = Settings(**values | given)
    if not settings.sandbox and (given.get("sandbox_host") or given.get("sandbox_port")):
        raise UsageError(
            "--sandbox-host and --sandbox-port need --sandbox, or commands would run unconfined."
        )
    return settings


def _read(file: Path) -> dict[str, object]:
    if not os.path.lexists(file):
        if os.path.lexists(misnamed := file.with_suffix(".yml")):
            raise ConfigError(f"{misnamed} is not read. Rename it to {file.name}.")
        return {}
    try:
        if not file.is_file() or file.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it must be a regular file of at most {MAX_CONFIG_BYTES // 1024} KiB")
        text = file.read_text(encoding="utf-8-sig")
        if odd := re.search(_NO_BREAK_SPACE, text, re.MULTILINE):  # YAML would take it as part of a word.
            line = text.count("\n", 0, odd.start()) + 1
            raise ValueError(f"line {line}: it has a no-break space. Type an ordinary space in its place.")
        document = load_yaml(text)
    except UnicodeError:
        raise ConfigError(f"{file}: it is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{file}: {error}") from None
    if not isinstance(document, dict | None):
        raise ConfigError(f"{file}: it must hold lines of the form `key: value`.")
    values: dict[str, object] = {}
    for written, value in (document or {}).items():
        key = str(written).strip("-").lower().replace("-", "_").replace("default_model", "model")
        if key in values:
            raise ConfigError(f"{file}: {key} is set twice.")
        values[key] = value
    return values


def _check(values: Mapping[str, object], base: Path, error: type[AnvilError], where: str) -> dict[str, Any]:
    """Relative paths start from ``base``."""
    tidy = {key: _tidy(key, value, base) for key, value in values.items() if value is not None}

    def convert(value: object, shape: type[S], place: str = "") -> S:
        try:
            return msgspec.convert(value, shape, strict=False)
        except msgspec.ValidationError as problem:
            raise error(where + _reword(str(problem), shape, place)) from None

    for key, shape in _NAMED_ENTRIES.items():  # One by one, since msgspec's errors do not name the entry.
        if isinstance(entries := tidy.get(key), Mapping):
            for name, entry in entries.items():
                convert(entry, shape, f"{key}.{name}")
    settings = convert(tidy, Settings)
    return {key: getattr(settings, key) for key in tidy}


def _tidy(key: str, value: Any, base: Path) -> object:
    """Accept the forms that people write for the same thing."""
    default = getattr(DEFAULTS, key) if key in SETTINGS else None
    if isinstance(default, tuple) and isinstance(value, str | os.PathLike):
        value = [value]
    if key == "sandbox_port" and isinstance(value, int):
        value = [value]
    if key in SETTINGS and SETTINGS[key].is_path:
        is_list = isinstance(value, list | tuple)
        return [_absolute(item, base) for item in value] if is_list else _absolute(value, base)
    if key == "permission_mode" and isinstance(value, str):
        return _MODES.get(re.sub("[-_]", "", value.lower()), value)
    if key in ("mcp_servers", "providers") and isinstance(value, Mapping):
        return {name: tidy_server(server) for name, server in value.items()}
    if key == "web" and isinstance(value, Mapping):
        return {name: _tidy(name, item, base) for name, item in value.items()}
    if isinstance(default, bool) or key == "allow_private":
        return _WORDS_FOR_BOOLEANS.get(str(value).lower(), value)
    return value


def tidy_server(server: object) -> object:
    """In ``args``, ``env`` and ``headers``, an unquoted ``8080`` or ``true`` is meant as text."""

    def as_text(item: object) -> object:
        return str(item).lower() if isinstance(item, int | float) else item

    if not isinstance(server, Mapping):
        return server
    tidy = {key: value for key, value in server.items() if value is not None}
    if isinstance(tidy.get("args"), list):
        tidy["args"] = [as_text(item) for item in tidy["args"]]
    for key in ("env", "headers"):
        if isinstance(tidy.get(key), Mapping):
            tidy[key] = {name: as_text(item) for name, item in tidy[key].items()}
    return tidy


def _absolute(path: object, base: Path) -> object:
    if not isinstance(path, str | os.PathLike):
        return path
    return os.path.abspath(base / os.path.expanduser(path))


def _reword(problem: str, shape: type[Section], outer: str) -> str:
    message, _, inner = problem.partition(" - at `$.")
    inner = inner.rstrip("`")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", message):
        from difflib import get_close_matches

        close = [] if inner else get_close_matches(unknown[1], shape.__struct_fields__, n=1)
        message = f"there is no setting {unknown[1]!r}" + (f". Did you mean {close[0]}?" if close else "")
    if inner == "permission_mode":
        message += f". The modes are {', '.join(_MODES.values())}."
    place = ".".join(filter(None, (outer, inner)))
    return f"{place}: {message}" if place else message
