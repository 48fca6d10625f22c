import pytest

from anvil.places import Places
from anvil.providers.registry import Providers
from anvil.settings import Settings
from tests.providers.asking import KEY


@pytest.fixture
def providers(server, portal, home, dead_url):
    """Makes a registry whose OpenAI and Anthropic are the scripted server. None unsets a variable."""
    made = []

    def make(environ=None, **settings):
        variables = {
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": server.url,
            "ANTHROPIC_API_KEY": f"{KEY}-anthropic",
            "OLLAMA_HOST": dead_url,
        } | (environ or {})
        variables = {name: value for name, value in variables.items() if value is not None}
        made.append(Providers(Settings(**settings), variables, Places(home, home, home), lambda: portal))
        return made[-1]

    yield make
    for registry in made:
        registry.close()


@pytest.fixture
def model(providers):
    def open_model(name="openai::test", effort=None, environ=None, **settings):
        return providers(environ, **{"llm_retries": 0, **settings}).open(name, effort)

    return open_model
