"""The providers that Anvil knows by name, and the user's own: where each is and which key it takes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

from msgspec.structs import replace

from anvil.config.settings import Api, ProviderSettings
from anvil.core.errors import ConfigError
from anvil.core.values import Value
from anvil.providers.local.names import STARTER

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)

# These never carry a secret, and hiding a value such as application/json would garble the user's files.
_PUBLIC = re.compile(r"accept(-\w+)?|content-type|user-agent|anthropic-(version|beta)|http-referer|x-title")
AUTH_TOKEN = "ANTHROPIC_AUTH_TOKEN"  # For a gateway that wants a bearer token.


class Headers(Value, frozen=True):
    """``problem`` is raised only when the provider is used, since its variables may be set only then."""

    values: tuple[tuple[str, str], ...] = ()
    variables: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    problem: str | None = None


class Provider(Value, frozen=True):
    name: str
    api: Api = "openai"
    base_url: str = ""
    default_model: str | None = None
    key_variable: str | None = None
    url_setting: str | None = None  # What to change when the address is wrong.
    key: str = ""
    has_own_url: bool = False
    headers: Headers = Headers()

    def __repr__(self) -> str:
        return f"Provider({self.name!r})"  # Keeps the key out of tracebacks and logs.

    @property
    def configured(self) -> bool:
        return bool(self.key) or self.has_own_url

    def check(self) -> None:
        """Raise ``ConfigError`` unless a request can be made. The message never shows the key."""
        key_is_optional = self.key_variable is None or (self.has_own_url and self.name in PRESETS)
        if not self.key and not key_is_optional:
            raise ConfigError(
                f"{self.name}: no API key. Set {self.key_variable}. Or run `anvil login {self.name}`."
            )
        if not re.fullmatch(r"[!-~]*", self.key):
            raise ConfigError(
                f"{self.name}: {self.key_variable} holds a space, a line break or a character outside ASCII. "
                "Set it to the key alone."
            )
        if self.headers.problem:
            raise ConfigError(self.headers.problem)
        if self.has_own_url and not is_http(self.base_url):
            raise ConfigError(f"{self.name}: {self.url_setting} must be an http:// or https:// URL.")


_OPENAI = ("OPENAI_API_KEY", "OPENAI_BASE_URL")

PRESETS: dict[str, tuple[Api, str, str, str | None, str | None]] = {
    "openai": ("openai", "https://api.openai.com/v1", "gpt-5.5", *_OPENAI),
    "anthropic": (
        "anthropic",
        "https://api.anthropic.com",
        "claude-sonnet-5-6",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_BASE_URL",
    ),
    "responses": ("responses", "https://api.openai.com/v1", "gpt-6.2-sol", *_OPENAI),
    "ollama": ("openai", "http://127.0.0.1:11434/v1", "qwen3", None, "OLLAMA_HOST"),
    "openrouter": ("openai", "https://openrouter.ai/api/v1", "openrouter/auto", "OPENROUTER_API_KEY", None),
    "deepseek": ("openai", "https://api.deepseek.com", "deepseek-flash", "DEEPSEEK_API_KEY", None),
    "gemini": (
        "openai",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "gemini-flash-latest",
        "GEMINI_API_KEY",
        None,
    ),
    "local": ("openai", "", STARTER, None, None),
}


def find_providers(own: Mapping[str, ProviderSettings], environ: Mapping[str, str]) -> dict[str, Provider]:
    """Every provider by name, in the order in which a default is looked for."""
    providers = [_preset(name, environ) for name in PRESETS]
    providers += [_own(name, entry, environ) for name, entry in own.items()]
    return {provider.name: provider for provider in providers}


def _preset(name: str, environ: Mapping[str, str]) -> Provider:
    api, base_url, model, key_variable, url_variable = PRESETS[name]
    if url := _read(environ, url_variable):
        base_url = _ollama_url(url) if name == "ollama" else url
    # A token is meant for a gateway, so there it wins over a key that was set for Anthropic itself.
    if name == "anthropic" and _read(environ, AUTH_TOKEN) and (url or not _read(environ, key_variable)):
        key_variable = AUTH_TOKEN
    if name == "openai" and not url:
        model = PRESETS["responses"][2]
    key = _read(environ, key_variable)
    return Provider(name, api, base_url, model, key_variable, url_variable, key, bool(url))


def _own(name: str, entry: ProviderSettings, environ: Mapping[str, str]) -> Provider:
    if name.lower() in PRESETS:
        raise ConfigError(f"providers.{name}: that is a built-in provider. Give yours another name.")
    if not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f"providers: the name {name!r} may hold only letters, digits, '_', '.' and '-'.")
    variable, url, setting = entry.api_key_env, entry.base_url.strip(), f"providers.{name}.base_url"
    if variable is not None and not variable.isidentifier():
        raise ConfigError(f"providers.{name}.api_key_env must name an environment variable, not hold a key.")
    if not is_http(url):
        raise ConfigError(f"{setting} must be an http:// or https:// URL.")
    headers = read_headers(f"providers.{name}.headers", entry.headers, environ)
    return Provider(name, entry.api, url, None, variable, setting, _read(environ, variable), True, headers)


def key_variables(providers: Iterable[Provider]) -> set[str]:
    """The environment variables that may hold a key, whether or not it is in use."""
    names = {AUTH_TOKEN, *(preset[3] for preset in PRESETS.values())}
    for provider in providers:
        names |= {provider.key_variable, *provider.headers.variables}
    return {name for name in names if name}


def _read(environ: Mapping[str, str], variable: str | None) -> str:
    return environ.get(variable, "").strip() if variable else ""


def _ollama_url(host: str) -> str:
    """Ollama's own variable may leave out the scheme, the host or the port."""
    if "://" not in host:
        address, slash, path = host.partition("/")
        address = f"127.0.0.1{address}" if address.startswith(":") else address
        port = "" if re.search(r":\d+$", address) else ":11434"
        host = f"http://{address}{port}{slash}{path}"
    return host.rstrip("/").removesuffix("/v1") + "/v1"


def is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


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


def key_slot(provider: Provider) -> str:
    """``responses`` is a second way to reach ``openai``, with the same key."""
    return "openai" if provider.name == "responses" else provider.name


def with_saved_keys(providers: Mapping[str, Provider], keys: Mapping[str, str]) -> dict[str, Provider]:
    """A key from the environment wins."""
    return {
        name: replace(each, key=each.key or keys.get(key_slot(each), "")) for name, each in providers.items()
    }
