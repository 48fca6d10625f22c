"""The real process, driven by the protocol's own client library, which checks the type of each frame."""

import asyncio
import contextlib
import os

import acp
from acp import schema

from tests.support.editor import ANVIL
from tests.support.model_server import HOLD, calls, delta, says
from tests.support.scripts import in_turn, read, shell, task, write


def text_block(text):
    return schema.TextContentBlock(type="text", text=text)


class Client:
    def __init__(self):
        self.updates, self.questions, self.results = [], [], []
        self.heard_text = asyncio.Event()

    async def session_update(self, session_id, update, **_):
        self.updates.append(update)
        if update.session_update == "agent_message_chunk":
            self.heard_text.set()

    async def request_permission(self, session_id, tool_call, options, **_):
        self.questions.append((tool_call, options))
        return schema.RequestPermissionResponse(
            outcome=schema.AllowedOutcome(outcome="selected", option_id="allow")
        )

    def observe(self, event):
        if result := event.message.get("result"):
            self.results.append(result)

    def of(self, kind):
        return [update for update in self.updates if update.session_update == kind]


@contextlib.asynccontextmanager
async def connected(client):
    spawned = acp.spawn_agent_process(client, *ANVIL, env=dict(os.environ), observers=[client.observe])
    async with spawned as (agent, _):
        hello = await agent.initialize(protocol_version=acp.PROTOCOL_VERSION)
        assert hello.agent_capabilities.load_session
        yield agent


def test_a_whole_prompt_and_its_replay(model, repo, caplog):
    plan = ("update_plan", {"plan": [{"step": "Look", "status": "in_progress"}]})
    model.script = in_turn(
        [delta(reasoning_content="Hm."), *calls(read("a"), write("a"), shell("true"), plan, task(0))]
    )

    async def main():
        live, later = Client(), Client()
        async with connected(live) as agent:
            opened = await agent.new_session(cwd=str(repo), mcp_servers=[])
            response = await agent.prompt(session_id=opened.session_id, prompt=[text_block("go")])
        async with connected(later) as agent:
            (listed,) = (await agent.list_sessions()).sessions
            await agent.load_session(session_id=listed.session_id, cwd=listed.cwd, mcp_servers=[])
        return opened, response, listed, live, later

    opened, response, listed, live, later = asyncio.run(main())
    assert [option.id for option in opened.config_options] == ["permission_mode", "model_selection"]
    assert response.stop_reason == "end_turn"
    (sent,) = [result for result in live.results if "stopReason" in result]  # Its types have no ``usage``.
    assert sent["usage"] == {
        "inputTokens": 3000,
        "outputTokens": 15,
        "totalTokens": 3015,
        "cachedReadTokens": 0,
    }
    assert response.field_meta["anvil"]["usage"] == {
        "input_tokens": 3000,
        "cached_tokens": 0,
        "output_tokens": 15,
    }
    assert [card.kind for card in live.of("tool_call")] == ["edit", "execute", "think", "read", "other"]
    (edit, options), _ = live.questions
    assert (edit.content[0].path, edit.content[0].new_text) == (str(repo / "a"), "new")
    assert [option.kind for option in options] == ["allow_once", "allow_always", "reject_once"]
    assert live.of("usage_update")[0].used == 1005
    assert listed.title == "go"
    for kind in ("tool_call", "plan"):
        assert later.of(kind) == live.of(kind) != []
    for kind in ("agent_thought_chunk", "agent_message_chunk"):
        assert [each.content for each in later.of(kind)] == [each.content for each in live.of(kind)] != []
    assert not caplog.records


def test_cancel_modes_and_close(model, repo, caplog):
    model.script = in_turn([delta(content="Wait"), HOLD], calls(write("a")), says("ok"))

    async def main():
        client = Client()
        async with connected(client) as agent:
            session = {"session_id": (await agent.new_session(cwd=str(repo), mcp_servers=[])).session_id}
            first = asyncio.create_task(agent.prompt(prompt=[text_block("go")], **session))
            await client.heard_text.wait()
            await agent.cancel(**session)
            assert (await first).stop_reason == "cancelled"
            await agent.set_session_mode(mode_id="readOnly", **session)
            changed = await agent.set_config_option(
                config_id="permission_mode", value="acceptEdits", **session
            )
            assert changed.config_options[0].current_value == "acceptEdits"
            await agent.prompt(prompt=[text_block("again")], **session)
            await agent.close_session(**session)
        return client

    client = asyncio.run(main())
    assert [update.current_mode_id for update in client.of("current_mode_update")] == [
        "readOnly",
        "acceptEdits",
    ]
    assert (repo / "a").exists()
    assert not client.questions
    assert not caplog.records
