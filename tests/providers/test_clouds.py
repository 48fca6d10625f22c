"""Each cloud's request is compared with the one that its vendor's SDK sends to the same server."""

import anthropic
import openai
import pytest
from openai.providers import bedrock, vertex

from anvil.config.settings import ProviderSettings
from anvil.core.errors import ConfigError
from anvil.providers.presets import endpoint_for, find_providers
from tests.providers.asking import Asked
from tests.providers.streams import message_item, messages_stream, responses_stream, text_block
from tests.support.model_server import says

TOKEN = "dummy-token-0123"
CLAUDE, GPT = "claude-sonnet-5-6", "gpt-6.2-sol"
CREDENTIALS = ("authorization", "api-key", "x-api-key")
ECHO = {"api_key_command": f"echo {TOKEN}"}
GOOGLE = {"GOOGLE_CLOUD_PROJECT": "shop", "GOOGLE_CLOUD_LOCATION": "us-east5"}

# The model, Anvil's variables (where {} is the server), its config, and the SDK's client.
CASES = {
    "bedrock-claude": (
        f"bedrock::anthropic.{CLAUDE}",
        {"AWS_BEARER_TOKEN_BEDROCK": TOKEN, "ANTHROPIC_BEDROCK_MANTLE_BASE_URL": "{}/anthropic"},
        {},
        lambda url: anthropic.AnthropicBedrockMantle(
            api_key=TOKEN, aws_region="us-east-1", base_url=f"{url}/anthropic"
        ),
    ),
    "bedrock-gpt": (
        f"bedrock::openai.{GPT}",
        {"AWS_BEARER_TOKEN_BEDROCK": TOKEN, "AWS_BEDROCK_BASE_URL": "{}/openai/v1"},
        {},
        lambda url: openai.OpenAI(
            provider=bedrock(api_key=TOKEN, region="us-east-1", base_url=f"{url}/openai/v1")
        ),
    ),
    "vertex-claude": (
        "vertex::claude-sonnet-4-5@20250929",
        GOOGLE | {"ANTHROPIC_VERTEX_BASE_URL": "{}/v1"},
        ECHO,
        lambda url: anthropic.AnthropicVertex(
            access_token=TOKEN, project_id="shop", region="us-east5", base_url=f"{url}/v1"
        ),
    ),
    "azure-claude": (
        f"azure::{CLAUDE}",
        {"ANTHROPIC_FOUNDRY_API_KEY": TOKEN, "ANTHROPIC_FOUNDRY_BASE_URL": "{}/anthropic/"},
        {},
        lambda url: anthropic.AnthropicFoundry(api_key=TOKEN, base_url=f"{url}/anthropic/"),
    ),
    "azure-claude-entra": (
        "azure::prod",
        {"ANTHROPIC_FOUNDRY_BASE_URL": "{}/anthropic/"},
        ECHO | {"models": {"prod": CLAUDE}},
        lambda url: anthropic.AnthropicFoundry(
            azure_ad_token_provider=lambda: TOKEN, base_url=f"{url}/anthropic/"
        ),
    ),
    "azure-gpt": (
        "azure::prod",
        {"AZURE_OPENAI_API_KEY": TOKEN, "AZURE_OPENAI_ENDPOINT": "{}/"},
        {"models": {"prod": GPT}},
        lambda url: openai.AzureOpenAI(api_key=TOKEN, api_version="v1", base_url=f"{url}/openai/v1"),
    ),
    "azure-gpt-entra": (
        f"azure::{GPT}",
        {"AZURE_OPENAI_AD_TOKEN": TOKEN, "AZURE_OPENAI_ENDPOINT": "{}/openai/v1/"},
        {},
        lambda url: openai.AzureOpenAI(azure_ad_token=TOKEN, api_version="v1", base_url=f"{url}/openai/v1"),
    ),
}


def any_api(request):
    if request.path.endswith("completions"):
        return says("ok")
    return (
        responses_stream(message_item("ok")) if "input" in request.body else messages_stream(text_block("ok"))
    )


def essentials(request):
    named = {key: request.body.get(key) for key in ("model", "anthropic_version", "stream")}
    return request.path.partition("?")[0], [request.headers.get(name) for name in CREDENTIALS], named


def endpoint(name, family, environ):
    cloud, _, model = name.partition("::")
    return endpoint_for(find_providers({}, environ)[cloud], model, family, environ)


@pytest.mark.parametrize("case", CASES)
def test_a_request_goes_where_the_vendors_sdk_sends_it_with_the_same_credentials(server, model, case):
    name, variables, entry, make_sdk = CASES[case]
    server.script = any_api
    cloud, _, served = name.partition("::")
    environ = {variable: value.format(server.url) for variable, value in variables.items()}
    line = model(name, environ=environ, providers={cloud: ProviderSettings(**entry)})
    reply = Asked(line).reply()
    with make_sdk(server.url) as sdk:
        if "gpt" in case:
            list(sdk.responses.create(model=served, input="hello", stream=True))
        else:
            messages = [{"role": "user", "content": "hello"}]
            list(sdk.messages.create(model=served, messages=messages, max_tokens=9, stream=True))
    ours, theirs = server.requests
    assert essentials(ours) == essentials(theirs)
    assert (reply.text, line.traits.is_priced, server.gets) == ("ok", True, [])
    assert line.context_window >= 200_000


@pytest.mark.parametrize("region", ["global", "us", "eu", "europe-west1"])
def test_vertex_has_the_sdks_host_for_each_region(region):
    found = endpoint(
        f"vertex::{CLAUDE}", "claude", {"ANTHROPIC_VERTEX_PROJECT_ID": "p", "CLOUD_ML_REGION": region}
    )
    with anthropic.AnthropicVertex(access_token=TOKEN, project_id="p", region=region) as sdk:
        assert found.base_url.startswith(f"{sdk.base_url}projects/p/locations/{region}/")
    assert (found.key_command, found.price_factor) == (
        "gcloud auth print-access-token",
        1 if region == "global" else 1.1,
    )


def test_the_other_addresses_are_the_sdks():
    environ = GOOGLE | {"AWS_REGION": "eu-west-1", "ANTHROPIC_FOUNDRY_RESOURCE": "shop"}
    clients = {
        ("bedrock::x", "claude"): anthropic.AnthropicBedrockMantle(api_key=TOKEN, aws_region="eu-west-1"),
        ("bedrock::x", "gpt"): openai.OpenAI(provider=bedrock(api_key=TOKEN, region="eu-west-1")),
        ("azure::x", "claude"): anthropic.AnthropicFoundry(api_key=TOKEN, resource="shop"),
        ("vertex::x", "gpt"): openai.OpenAI(
            provider=vertex(project="shop", location="us-east5", token_provider=lambda: TOKEN)
        ),
    }
    for (name, family), sdk in clients.items():
        with sdk:
            assert endpoint(name, family, environ).base_url == str(sdk.base_url).rstrip("/")


def test_gemini_on_vertex_is_named_with_its_publisher(server, model):
    environ = GOOGLE | {"ANTHROPIC_VERTEX_BASE_URL": f"{server.url}/v1"}
    Asked(
        model("vertex::gemini-3.8-flash", environ=environ, providers={"vertex": ProviderSettings(**ECHO)})
    ).reply()
    (request,) = server.requests
    assert request.path == "/v1/projects/shop/locations/us-east5/endpoints/openapi/chat/completions"
    assert request.body["model"] == "google/gemini-3.8-flash"


@pytest.mark.parametrize(
    ("name", "environ", "named"),
    [
        ("bedrock", {"AWS_BEARER_TOKEN_BEDROCK": TOKEN}, "AWS_REGION"),
        ("bedrock", {"AWS_REGION": "us-east-1"}, "AWS_BEARER_TOKEN_BEDROCK"),
        ("bedrock", {"AWS_REGION": "east.invalid/"}, "only letters"),
        ("vertex", {}, "ANTHROPIC_VERTEX_PROJECT_ID"),
        ("azure::prod", {}, "AZURE_OPENAI_ENDPOINT"),
        (f"azure::{CLAUDE}", {"ANTHROPIC_FOUNDRY_RESOURCE": "shop"}, "ANTHROPIC_FOUNDRY_API_KEY"),
    ],
)
def test_a_missing_or_wrong_variable_is_named(model, name, environ, named):
    with pytest.raises(ConfigError, match=named):
        model(name, environ=environ)


def test_an_own_provider_with_a_clouds_name_stays_what_it_was(server, model):
    Asked(model("azure::prod", providers={"azure": ProviderSettings(base_url=f"{server.url}/v1")})).reply()
    assert server.requests[0].path == "/v1/chat/completions"


def test_a_key_that_other_programs_use_chooses_no_model(providers):
    unset = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"])
    registry = providers(
        unset | dict.fromkeys(["GOOGLE_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "OLLAMA_API_KEY"], TOKEN)
    )
    assert registry.default() is None
    assert TOKEN not in registry.environ_without_keys().values()
