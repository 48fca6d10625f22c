"""A provider's own headers, whose values may name environment variables as ``${VAR}``."""

from __future__ import annotations

import re
from collections.abc import Mapping

from anvil.core.errors import ConfigError
from anvil.core.values import Value

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)

# These never carry a secret, and hiding a value such as application/json would garble the user's files.
_PUBLIC = re.compile(r"accept(-\w+)?|content-type|user-agent|anthropic-(version|beta)|http-referer|x-title")


class Headers(Value, frozen=True):
    """``problem`` is raised only when the provider is used, since its variables may be set only then."""

    values: tuple[tuple[str, str], ...] = ()
    variables: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    problem: str | None = None


def read_headers(setting: str, written: Mapping[str, str], environ: Mapping[str, str]) -> Headers:
    values: dict[str, str] = {}
    variables: dict[str, str] = {}
    problem = None
    for name, text in written.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ConfigError(f"{setting}: a name holds a space, a colon or the like. Write `Name: value`.")
        if name.lower() in ("content-length", "transfer-encoding"):
            raise ConfigError(f"{setting}.{name} cannot be set.")
        if "${" in _VARIABLE.sub("", text):
            raise ConfigError(f"{setting}.{name}: write a variable as ${{NAME}}, with nothing else inside.")
        used = {variable: environ.get(variable, "").strip() for variable in _VARIABLE.findall(text)}
        value = _VARIABLE.sub(lambda found: environ.get(found[1], "").strip(), text).strip()
        if unset := [variable for variable, content in used.items() if not content]:
            problem = f"{setting}.{name} needs the environment variable {unset[0]}, which is not set."
        elif not re.fullmatch(r"[ -~]*", value):
            problem = f"{setting}.{name} holds a line break or a character outside ASCII."
        values[name.lower()] = value
        variables |= used
    # A server may quote a token without the scheme that came before it.
    private = (value for name, value in values.items() if not _PUBLIC.fullmatch(name))
    tokens = (re.sub(r"(?i)^(bearer|basic|token) +", "", value) for value in private)
    return Headers(tuple(values.items()), tuple(variables), (*tokens, *variables.values()), problem)
