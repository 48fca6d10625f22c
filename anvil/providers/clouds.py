"""Where Bedrock, Vertex and Azure serve a model.

Each has one endpoint for Claude and one for other models.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from urllib.parse import quote

from msgspec.structs import replace

from anvil.core.errors import ConfigError
from anvil.providers.presets import BEARER, Provider, first_set, with_sdk_headers

_REGIONAL = 1.1  # What an endpoint that is tied to a region costs, as a multiple of the list price.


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
