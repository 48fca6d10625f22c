"""Ollama: the real server, on a port and in a home of its own, with models made from the starter."""

import json
import os
import shutil
import socket
import subprocess

import httpx
import pytest

from anvil.config.app_dirs import AppDirs
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ConfigError
from anvil.core.model import ModelTraits, Remark
from anvil.core.values import Text, ToolResult, Turn, UserMessage
from anvil.providers.api import Target
from anvil.providers.listing import ServedModel
from anvil.providers.ollama import OllamaReader
from anvil.providers.presets import Provider
from anvil.providers.profiles import ModelProfile
from anvil.providers.registry import ModelInfo
from tests.providers.asking import Asked
from tests.support.model_server import Refusal
from tests.support.waiting import eventually

NO_KEYS = dict.fromkeys(["OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"])

TEMPLATE = """<|start_of_role|>system<|end_of_role|>{{ .System }}{{ if .Tools }}

You have these tools:
<tools>
{{ range .Tools }}{{ json . }}
{{ end }}</tools>

To call one, write:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>{{ end }}<|end_of_text|>
{{ range .Messages }}{{ if eq .Role "tool" }}<|start_of_role|>user<|end_of_role|>
<tool_response>
{{ .Content }}
</tool_response><|end_of_text|>
{{ else if ne .Role "system" }}<|start_of_role|>{{ .Role }}<|end_of_role|>{{ .Content }}
{{- if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{ end }}</tool_call>{{ end }}<|end_of_text|>
{{ end }}{{ end }}<|start_of_role|>assistant<|end_of_role|>"""


def answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.ConnectError:
        return False


@pytest.fixture
def ollama(starter, tmp_path):
    """The address of a server with two models: ``able`` can call tools, and ``plain``, the newer, cannot."""
    if not (program := shutil.which("ollama")):
        pytest.skip("ollama is not installed")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{free.getsockname()[1]}"
    home = tmp_path / "ollama"
    home.mkdir()
    environ = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
    (weights,) = (AppDirs.find(os.environ).cache / "models").resolve().glob("*.gguf")
    modelfiles = {
        "able": f'FROM {weights}\nPARAMETER temperature 0\nPARAMETER num_thread 1\nTEMPLATE """{TEMPLATE}"""',
        "plain": 'FROM able\nTEMPLATE "{{ .Prompt }}"',
    }
    with subprocess.Popen(
        [program, "serve"], env=environ, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as serving:
        try:
            eventually(lambda: answers(url))
            for name, text in modelfiles.items():
                (home / "Modelfile").write_text(text)
                subprocess.run(
                    [program, "create", name], env=environ, cwd=home, check=True, capture_output=True
                )
            yield url
        finally:
            serving.terminate()
    shutil.rmtree(home)


@pytest.mark.timeout(600, func_only=True)
def test_the_real_server_gets_a_usable_window_and_a_model_with_tools_and_cuts_nothing(
    ollama, providers, monkeypatch
):
    monkeypatch.setattr("tests.providers.asking.PATIENCE", 300)  # Busy cores slow a real model down tenfold.
    registry = providers(NO_KEYS | {"OLLAMA_HOST": ollama})
    assert registry.choose(CancelToken()) == "ollama::able:latest"
    assert [m for m in registry.listing().models if "ollama" in m.id] == [
        ModelInfo("ollama::able:latest", 32_768)
    ]
    assert (
        "Choose a model that can call tools" in Asked(registry.open("ollama::plain", None)).failure().message
    )

    lines = []
    feed = OllamaReader.feed
    monkeypatch.setattr(
        OllamaReader, "feed", lambda reader, data: (feed(reader, data), lines.append(reader.progress))
    )
    able, question = (
        registry.open("ollama::able", "high"),
        UserMessage((Text("Use the read tool to read the file colour.txt."),)),
    )
    assert able.traits == ModelTraits("other", is_very_small=True, accepts_images=False, is_priced=True)
    asked = Asked(able, question)
    (call,) = (reply := asked.reply()).calls
    assert (call.name, json.loads(call.arguments)) == ("read", {"path": "colour.txt"})
    assert "It takes none" in asked.of(Remark)[0].text  # An effort would have been an HTTP 400.
    assert len(set(lines)) > 10  # Each token of the call held off the stall clock.
    answer = Asked(able, question, Turn(reply, (ToolResult(call.id, "The colour is turquoise."),))).reply()
    assert ("turquoise" in answer.text.lower(), answer.usage.cost_usd) == (True, 0)
    assert httpx.get(f"{ollama}/api/ps", trust_env=False).json()["models"][0]["context_length"] == 32_768

    long = UserMessage((Text("word " * 40_000),))
    assert Asked(able, long, Turn(answer), question).failure().kind == "overflow"


@pytest.mark.parametrize(
    ("served", "setting", "variable", "window"),
    [
        ({}, None, "", 65_536),
        ({"chosen_window": 4096}, None, "8192", 65_536),
        ({"chosen_window": 100_000}, None, "20000", 100_000),
        ({}, None, "20000", 20_000),
        ({"chosen_window": 100_000}, 2000, "", 2000),
        ({}, 500_000, "", 131_072),
    ],
)
def test_the_window_is_the_first_usable_choice_that_the_model_can_take(served, setting, variable, window):
    model = ServedModel(131_072, capabilities=("tools",), **served)
    assert (
        model.applied_to(ModelProfile(), setting, {"OLLAMA_CONTEXT_LENGTH": variable}).context_window
        == window
    )


@pytest.mark.parametrize(
    "ending", [{"done": True}, {"done": True, "done_reason": "length"}, {"error": "error parsing tool call"}]
)
def test_a_call_that_ollama_swallowed_is_reported(ending):
    reader = OllamaReader(Target(Provider("ollama"), "test", ModelProfile()), lambda kind, text: None)
    for line in ({"message": {"content": "I will."}}, *[{"logprobs": [{}]}] * 20, ending):
        reader.feed(json.dumps(line))
    assert (reader.complete, reader.reply().malformed) == (True, True)


def test_a_server_that_is_not_ready_is_asked_again_rather_than_asked_unsafely(server, providers, model):
    with pytest.raises(ConfigError, match="Check OLLAMA_HOST"):
        model("ollama::test")
    registry = providers({"OLLAMA_HOST": server.url})
    server.pages["/api/tags"] = Refusal(503, "starting")
    with pytest.raises(ConfigError, match="starting"):
        registry.open("ollama::test", None)
    del server.pages["/api/tags"]  # As behind a proxy that passes on only /v1.
    assert Asked(registry.open("ollama::test", None)).reply().text == "done"
    assert server.requests[0].path == "/v1/chat/completions"
