"""A tool round trip through each API, against the embedded llama.cpp server."""

import json
import os

from actors.records import Text, ToolResult, Turn, UserMessage
from anvil.places import Places
from anvil.providers.local.servers import LocalServers
from anvil.settings import ProviderSettings
from tests.providers.asking import Asked


def test_a_tool_round_trip_works_through_all_three_apis(starter, portal, model):
    servers = LocalServers(Places.find(os.environ), os.environ, portal, None)
    try:
        endpoint = portal.call(lambda: servers.endpoint(starter.removeprefix("local::"), print))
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
