"""A tool round trip through each API, against the embedded llama.cpp server."""

import json
import os

import pytest

from anvil.config.app_dirs import AppDirs
from anvil.config.settings import ProviderSettings
from anvil.core.values import Text, ToolResult, Turn, UserMessage
from anvil.providers.local.servers import LocalServers
from tests.providers.asking import Asked

pytestmark = pytest.mark.timeout(600, func_only=True)


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """Busy cores slow a real model down tenfold."""
    monkeypatch.setattr("tests.providers.asking.PATIENCE", 300)


def test_a_tool_round_trip_works_through_all_three_apis(starter, event_loop, model):
    servers = LocalServers(AppDirs.find(os.environ), os.environ, event_loop, None)
    try:
        endpoint = event_loop.spawn(lambda: servers.endpoint(starter.removeprefix("local::"), print)).result()
        for api in ("openai", "anthropic", "responses"):
            own = {"live": ProviderSettings(api=api, base_url=endpoint.base_url, api_key_env="LIVE_KEY")}
            line = model("live::starter", environ={"LIVE_KEY": endpoint.api_key}, providers=own)
            question = UserMessage((Text("Use the read tool to read the file colour.txt."),))
            reply = Asked(line, question).reply()
            call = reply.calls[0]
            assert (call.name, json.loads(call.arguments)) == ("read", {"path": "colour.txt"})
            results = tuple(ToolResult(call.id, "The colour is turquoise.") for call in reply.calls)
            answer = Asked(line, question, Turn(reply, results)).reply()
            assert "turquoise" in answer.text.lower()
            assert answer.usage.input_tokens > reply.usage.input_tokens > 0
    finally:
        servers.close()
