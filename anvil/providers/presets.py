"""The providers that Anvil knows by name, and the user's own: where each is and which key it takes.

A cloud (Bedrock, Vertex or Azure) has one endpoint for Claude and one for other models.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, urlsplit

from msgspec.structs import replace

from anvil.config.settings import Api, ProviderSettings
from anvil.core.errors import ConfigError
from anvil.core.values import Value
from anvil.providers.local import STARTER

_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)

# These never carry a secret, and hiding a value such as application/json would garble the user's files.
_PUBLIC = re.compile(
    r"accept(-\w+)?|content-type|user-agent|anthropic-(version|beta)|http-referer|x-title"
    r"|openai-(organization|project)"
)
AUTH_TOKEN = "ANTHROPIC_AUTH_TOKEN"  # For a gateway that wants a bearer token.
BEARER = ("authorization",)
_REGIONAL = 1.1  # What a cloud's endpoint that is tied to a region costs, as a multiple of the list price.
_OTHER_KEYS = (AUTH_TOKEN, "OLLAMA_API_KEY", "AZURE_OPENAI_AD_TOKEN", "ANTHROPIC_FOUNDRY_API_KEY")


class Headers(Value, frozen=True):
    """A provider's own headers. ``problem`` is raised only on use, as only then must variables be set."""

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
    key_command: str = ""  # Its output takes the place of ``key``.
    key_ttl: float = 0
    key_headers: tuple[str, ...] = ()  # Those that carry the key, if not the API's usual one.
    models: tuple[tuple[str, str], ...] = ()  # Each deployment, and the model that it is.
    client_cert: tuple[str, str | None] | None = None  # Its file, and that of its private key.
    needs_naming: bool = False  # Its key may be there for another program, so it makes no default.
    is_cloud: bool = False  # ``endpoint_for`` fills in its API, its address and the fields below.
    names_model_in_path: bool = False
    model_prefix: str = ""
    price_factor: float = 1

    def __repr__(self) -> str:
        return f"Provider({self.name!r})"  # Keeps the key out of tracebacks and logs.

    @property
    def has_key(self) -> bool:
        return bool(self.key or self.key_command)

    @property
    def configured(self) -> bool:
        return (self.has_key and not self.needs_naming) or self.has_own_url

    @property
    def key_slot(self) -> str:
        """The name under which its key is saved. ``responses`` is a second way to reach ``openai``."""
        return "openai" if self.name == "responses" else self.name

    def with_saved_key(self, keys: Mapping[str, str]) -> Provider:
        """Add its saved key. One from the environment wins, unless that may be there for another program."""
        if not (saved := keys.get(self.key_slot)):
            return self
        if self.name == "gemini" and self.needs_naming:
            return replace(self, key=saved, needs_naming=False)
        return replace(self, key=self.key or saved)

    def real_name(self, model: str) -> str:
        """Return the model behind a deployment's name, or else that name."""
        return dict(self.models).get(model, model)

    def check(self) -> None:
        """Raise ``ConfigError`` unless a request can be made. The message never shows the key."""
        key_is_optional = self.key_variable is None or (self.has_own_url and self.name in PRESETS)
        if not self.has_key and not key_is_optional:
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
        if (self.has_own_url or self.is_cloud) and not is_http(self.base_url):
            raise ConfigError(f"{self.name}: {self.url_setting} must be an http:// or https:// URL.")


_OPENAI = ("OPENAI_API_KEY", "OPENAI_BASE_URL")
_ANTHROPIC = ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL")
_GEMINI_URL = "https://generativelanguage.googleapis.com/v1beta/openai"

# The API, the address and the default model of each, and the variables of its key and of its address.
PRESETS: dict[str, tuple[Api, str, str, str | None, str | None]] = {
    "openai": ("openai", "https://api.openai.com/v1", "gpt-5.5", *_OPENAI),
    "anthropic": ("anthropic", "https://api.anthropic.com", "claude-sonnet-5-6", *_ANTHROPIC),
    "responses": ("responses", "https://api.openai.com/v1", "gpt-6.2-sol", *_OPENAI),
    "ollama": ("openai", "http://127.0.0.1:11434/v1", "qwen3", None, "OLLAMA_HOST"),
    "openrouter": ("openai", "https://openrouter.ai/api/v1", "openrouter/auto", "OPENROUTER_API_KEY", None),
    "deepseek": ("openai", "https://api.deepseek.com", "deepseek-flash", "DEEPSEEK_API_KEY", None),
    "gemini": ("openai", _GEMINI_URL, "gemini-flash-latest", "GEMINI_API_KEY", None),
    "local": ("openai", "", STARTER, None, None),
}

# The default model and the key's variable of each cloud. Azure's models have the names of their deployments.
CLOUDS = {
    "bedrock": ("anthropic.claude-sonnet-5-6", "AWS_BEARER_TOKEN_BEDROCK"),
    "vertex": ("claude-sonnet-5-6", None),
    "azure": (None, "AZURE_OPENAI_API_KEY"),
}


def find_providers(own: Mapping[str, ProviderSettings], environ: Mapping[str, str]) -> dict[str, Provider]:
    """Every provider by name, in the order in which a default is looked for."""
    providers = {name: _preset(name, environ) for name in PRESETS}
    for name, (model, variable) in CLOUDS.items():
        key = _read(environ, variable)
        providers[name] = Provider(
            name, default_model=model, key_variable=variable, key=key, needs_naming=True, is_cloud=True
        )
    for name, entry in own.items():
        if entry.base_url is not None:
            providers[name] = _amended(_own(name, entry), name, entry, environ)
        elif name not in providers or entry.api:
            raise ConfigError(f"providers.{name} needs a base_url.")
        else:
            for each in (name, "responses") if name == "openai" and "responses" not in own else (name,):
                providers[each] = _amended(providers[each], name, entry, environ)
    return providers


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
    provider = Provider(name, api, base_url, model, key_variable, url_variable, key, bool(url))
    shared = {"gemini": "GOOGLE_API_KEY", "ollama": "OLLAMA_API_KEY"}.get(name)
    if not key and (key := _read(environ, shared)):
        provider = replace(provider, key_variable=shared, key=key, needs_naming=True)
    if key_variable == AUTH_TOKEN:
        provider = replace(provider, key_headers=BEARER)
    return with_sdk_headers(provider, provider.key_slot, environ)


def _own(name: str, entry: ProviderSettings) -> Provider:
    """A provider of the user's own. One that has a cloud's name takes that cloud's place."""
    if name.lower() in PRESETS:
        raise ConfigError(
            f"providers.{name}: that is a built-in provider. Give yours another name, or leave out base_url."
        )
    if not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f"providers: the name {name!r} may hold only letters, digits, '_', '.' and '-'.")
    url, setting = (entry.base_url or "").strip(), f"providers.{name}.base_url"
    if not is_http(url):
        raise ConfigError(f"{setting} must be an http:// or https:// URL.")
    return Provider(name, entry.api or "openai", url, url_setting=setting, has_own_url=True)


def _amended(provider: Provider, name: str, entry: ProviderSettings, environ: Mapping[str, str]) -> Provider:
    """Apply the config's entry of this name."""
    command = (entry.api_key_command or "").strip()
    if (variable := entry.api_key_env) is not None:
        if not variable.isidentifier():
            raise ConfigError(
                f"providers.{name}.api_key_env must name an environment variable, not hold a key."
            )
        if command:
            raise ConfigError(f"providers.{name} takes either api_key_env or api_key_command, not both.")
        provider = replace(provider, key_variable=variable, key=_read(environ, variable))
    if command and provider.api == "anthropic" and provider.has_own_url:  # Gateways want one or the other.
        provider = replace(provider, key_headers=("x-api-key", *BEARER))
    if entry.client_key and not entry.client_cert:
        raise ConfigError(f"providers.{name}.client_key needs a client_cert.")
    return replace(
        provider,
        headers=_joined(provider.headers, read_headers(f"providers.{name}.headers", entry.headers, environ)),
        key_command=command,
        key_ttl=entry.api_key_ttl_secs,
        models=tuple(entry.models.items()),
        client_cert=(entry.client_cert, entry.client_key) if entry.client_cert else None,
        needs_naming=provider.needs_naming and (provider.is_cloud or not command),
    )


def with_sdk_headers(provider: Provider, maker: str, environ: Mapping[str, str]) -> Provider:
    """Add the headers that the maker's own SDK takes from the environment. Those of the config win."""
    if maker not in ("anthropic", "openai"):
        return provider
    variable, written = f"{maker.upper()}_CUSTOM_HEADERS", {}
    if maker == "openai":
        ids = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
        written = {header: _read(environ, name) for header, name in ids.items() if _read(environ, name)}
    lines = (line.partition(":") for line in _read(environ, variable).split("\n"))
    written |= {name.strip(): value for name, colon, value in lines if colon}
    try:
        headers = read_headers(variable, written, None)
    except ConfigError as error:  # It must not keep anyone from using another provider.
        headers = Headers(secrets=(_read(environ, variable),), problem=str(error))
    return replace(provider, headers=_joined(replace(headers, variables=(variable,)), provider.headers))


def _joined(first: Headers, winning: Headers) -> Headers:
    return Headers(
        tuple(dict((*first.values, *winning.values)).items()),
        first.variables + winning.variables,
        first.secrets + winning.secrets,
        first.problem or winning.problem,
    )


def key_variables(providers: Iterable[Provider]) -> set[str]:
    """The environment variables that may hold a key, whether or not it is in use."""
    names = {*_OTHER_KEYS, *(preset[3] for preset in PRESETS.values())}
    for provider in providers:
        names |= {provider.key_variable, *provider.headers.variables}
    return {name for name in names if name}


def first_set(environ: Mapping[str, str], *variables: str) -> tuple[str, str]:
    """Return the first of the variables that is set, and its value. If none is, the value is empty."""
    variable = next((name for name in variables if _read(environ, name)), variables[0])
    return variable, _read(environ, variable)


def _read(environ: Mapping[str, str], variable: str | None) -> str:
    return environ.get(variable, "").strip() if variable else ""


def _ollama_url(host: str) -> str:
    """The address in ``OLLAMA_HOST``, which may leave out the scheme, the host or the port."""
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


def read_headers(setting: str, written: Mapping[str, str], environ: Mapping[str, str] | None) -> Headers:
    """Check headers, and replace each ``${NAME}`` in their values if there is an ``environ``."""
    values: dict[str, str] = {}
    variables: dict[str, str] = {}
    problem = None
    for name, text in written.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ConfigError(f"{setting}: a name holds a space, a colon or the like. Write `Name: value`.")
        if name.lower() in ("content-length", "transfer-encoding"):
            raise ConfigError(f"{setting}.{name} cannot be set.")
        value, used = text.strip(), {}
        if environ is not None:
            if "${" in _VARIABLE.sub("", text):
                raise ConfigError(
                    f"{setting}.{name}: write a variable as ${{NAME}}, with nothing else inside."
                )
            used = {variable: _read(environ, variable) for variable in _VARIABLE.findall(text)}
            value = _VARIABLE.sub(lambda found: _read(environ, found[1]), text).strip()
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


def endpoint_for(cloud: Provider, model: str, family: str, environ: Mapping[str, str]) -> Provider:
    """Return the cloud as a provider of this model. Raises ``ConfigError`` if a variable is missing."""
    route = {"bedrock": _bedrock, "vertex": _vertex, "azure": _azure}[cloud.name]
    found = route(cloud, model, family, environ)
    return with_sdk_headers(found, "anthropic", environ) if family == "claude" else found


def _bedrock(cloud: Provider, model: str, family: str, environ: Mapping[str, str]) -> Provider:
    is_claude = family == "claude"
    setting = "ANTHROPIC_BEDROCK_MANTLE_BASE_URL" if is_claude else "AWS_BEDROCK_BASE_URL"
    if not (url := first_set(environ, setting)[1]):
        setting, region = _label(cloud, environ, "AWS_REGION", "AWS_DEFAULT_REGION")
        url = f"https://bedrock-mantle.{region}.api.aws/{'anthropic' if is_claude else 'openai/v1'}"
    return replace(
        cloud,
        api="anthropic" if is_claude else "responses" if family == "gpt" else "openai",
        base_url=url,
        url_setting=setting,
        key_headers=BEARER,
        price_factor=1 if model.startswith("global.") else 1.2 if "us-gov" in url else _REGIONAL,
    )


def _vertex(cloud: Provider, model: str, family: str, environ: Mapping[str, str]) -> Provider:
    order = 1 if family == "claude" else -1  # The variables of the model's own SDK come first.
    projects = ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT")[::order]
    if not (project := first_set(environ, *projects)[1]):
        raise ConfigError(f"vertex: no project. Set {projects[0]}.")
    regions = ("CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION")[::order]
    setting, region = _label(cloud, environ, *regions, default="global")
    host = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}.get(region)
    url = f"https://{host or f'{region}-aiplatform'}.googleapis.com/v1"
    if (own := first_set(environ, "ANTHROPIC_VERTEX_BASE_URL"))[1]:
        setting, url = own
    url = f"{url.rstrip('/')}/projects/{quote(project, safe=':')}/locations/{region}"
    command = cloud.key_command or ("" if cloud.key else "gcloud auth print-access-token")
    cloud = replace(cloud, url_setting=setting, key_command=command, key_headers=BEARER)
    if family == "claude":
        return replace(
            cloud,
            api="anthropic",
            base_url=f"{url}/publishers/anthropic/models",
            names_model_in_path=True,
            price_factor=1 if region == "global" else _REGIONAL,
        )
    if family == "gpt" and "/" not in model:
        return replace(cloud, api="responses", base_url=f"{url}/publishers/openai/v1")
    prefix = "" if "/" in model else "google/"
    return replace(cloud, api="openai", base_url=f"{url}/endpoints/openapi", model_prefix=prefix)


def _azure(cloud: Provider, model: str, family: str, environ: Mapping[str, str]) -> Provider:
    keys: tuple[str, ...] = ("AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_API_KEY")
    if family == "claude":
        setting, url = first_set(environ, "ANTHROPIC_FOUNDRY_BASE_URL")
        if not url:
            setting, resource = _label(cloud, environ, "ANTHROPIC_FOUNDRY_RESOURCE")
            url = f"https://{resource}.services.ai.azure.com/anthropic"
        cloud = replace(cloud, api="anthropic", key_headers=("x-api-key", "api-key"))
        keys = ("ANTHROPIC_FOUNDRY_API_KEY", *keys)
    else:
        setting, url = first_set(environ, "AZURE_OPENAI_ENDPOINT")
        if not url:
            raise ConfigError(
                f"azure: no endpoint. Set {setting}. If {model} is a deployment of Claude, say so in "
                "providers.azure.models."
            )
        url = re.sub(r"(/openai(/v1)?)?/*$", "", url, count=1) + "/openai/v1"
        api = "responses" if family in ("gpt", "other") else "openai"
        cloud = replace(cloud, api=api, key_headers=("api-key",))
    if cloud.key_variable == keys[-1]:  # Else the config names a variable of its own.
        variable, key = first_set(environ, *keys)
        fallback = keys[0] if family == "claude" else keys[-1]
        cloud = replace(cloud, key_variable=variable if key else fallback, key=key or cloud.key)
    if cloud.key_command or cloud.key_variable == "AZURE_OPENAI_AD_TOKEN":
        cloud = replace(cloud, key_headers=BEARER)
    return replace(cloud, base_url=url, url_setting=setting)


def _label(cloud: Provider, environ: Mapping[str, str], *names: str, default: str = "") -> tuple[str, str]:
    """Return a variable and its value, checked because it becomes part of a host's name."""
    variable, value = first_set(environ, *names)
    if not (value := value.lower() or default):
        raise ConfigError(f"{cloud.name}: set {variable}.")
    if not re.fullmatch(r"[a-z0-9-]+", value):
        raise ConfigError(f"{cloud.name}: {variable} may hold only letters, digits and '-'.")
    return variable, value
