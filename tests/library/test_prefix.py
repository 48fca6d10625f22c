"""Each request extends the one before: through changed files, summaries, forked lanes and found tools."""

import pytest

import anvil
from tests.providers.streams import (
    call_item,
    message_item,
    messages_stream,
    responses_stream,
    text_block,
    thinking_block,
)
from tests.support.model_server import calls, says
from tests.support.scripts import read, task, write

AGENT = "---\nname: {0}\ndescription: About {0}\n---\nBe the {0}."


def extends(later, earlier, key="messages"):
    same = all(later.body.get(name) == earlier.body.get(name) for name in ("tools", "system", "tool_choice"))
    return same and later.body[key][: len(earlier.body[key])] == earlier.body[key]


def in_order(*replies, then=None):
    remaining = list(replies)
    return lambda request: remaining.pop(0) if remaining else then or says("done")


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def many_tools():
    def make(number):
        about = "Refund an invoice." if number == 137 else f"Look up widget {number}."

        def tool(amount: int) -> str:
            return f"RAN {number}"

        return anvil.tool(name=f"tool_{number}", description=about + " More." * 30, read_only=True)(tool)

    return [make(number) for number in range(200)]


def claude_calls(name, arguments, call_id):
    start = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
    return messages_stream(thinking_block("hm", f"signed-{call_id}"), (start,), stop="tool_use")


@pytest.fixture
def claude(model, monkeypatch):
    monkeypatch.setenv("ANVIL_MODEL", "anthropic::claude-sonnet-5-6")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url)
    return model


def test_changed_instructions_agents_and_skills_are_appended_once(model, repo, open_session):
    put(repo / "AGENTS.md", "Use tabs.")
    put(repo / ".claude/skills/old/SKILL.md", AGENT.format("old"))
    model.script = in_order(says("one"), calls(task("x", "critic")))
    session = open_session()
    session.run("one")
    put(repo / "AGENTS.md", "Use spaces.")
    put(repo / ".claude/agents/critic.md", AGENT.format("critic"))
    put(repo / ".claude/skills/new/SKILL.md", AGENT.format("new"))
    assert session.run("two").lanes[0].status == "completed"
    first, last = model.requests[0], model.requests[-1]
    assert extends(last, first)
    assert [last.text.count(news) for news in ("Use spaces.", "About critic", "About new")] == [1, 1, 1]


def test_a_change_is_told_again_after_a_summary_and_when_it_is_taken_back(model, repo, open_session):
    put(repo / "AGENTS.md", "Use tabs.")
    session = open_session()
    session.run("one")
    put(repo / "AGENTS.md", "Use spaces.")
    for prompt in ("two", "/compact", "three"):
        session.run(prompt)
    assert "Use spaces." in model.requests[-1].said_by("user")[-1]
    put(repo / "AGENTS.md", "Use tabs.")
    session.run("four")
    assert "Use tabs." in model.requests[-1].said_by("user")[-1]


@pytest.mark.slow
def test_the_prefix_holds_in_another_process(model, repo, command):
    put(repo / "AGENTS.md", "Use tabs.")
    command("-p", "one", "--no-bifrost")
    put(repo / "AGENTS.md", "Use spaces.")
    command("-p", "two", "--no-bifrost", "--continue")
    first, second = model.requests
    assert extends(second, first)
    assert "Use spaces." in second.text


def test_a_summary_that_is_answered_with_a_call_is_asked_for_without_tools(model, repo, open_session):
    model.script = in_order(says("one"), calls(write("a.txt")), says("THE SUMMARY"))
    session = open_session()
    for prompt in ("one", "/compact", "two"):
        session.run(prompt)
    first, in_place, apart, after = model.requests
    assert extends(in_place, first)
    assert "Summarize" in in_place.said_by("user")[-1]
    assert not apart.tools
    assert "THE SUMMARY" in after.text
    assert not (repo / "a.txt").exists()


def test_a_full_window_is_summarized_from_its_cache_and_leaves_no_stale_signature(claude, repo, open_session):
    put(repo / "a.txt", "word " * 3000)

    def script(request):
        if "Summarize" in str(request.body["messages"][-1]) or "THE SUMMARY" in request.text:
            return messages_stream(text_block("THE SUMMARY"))
        return claude_calls(*read("a.txt"), f"c{len(claude.requests)}")

    claude.script = script
    open_session(context_window=30_000).run("go")
    before, summary, after = claude.requests[-3:]
    assert extends(summary, before)
    assert "signed-" in summary.text
    assert "tool_result" in after.text
    assert "signed-" not in after.text


def test_a_fork_has_its_parents_prefix_and_only_its_own_authority(model, repo, open_session):
    put(repo / "a.txt", "THE FACT")
    model.script = in_order(
        calls(read("a.txt")), calls(task("x", fork=True)), calls(write("b.txt"), task("y"))
    )
    result = open_session(lane_controls=True).run("go")
    _, parent, lane, refused, after = model.requests
    assert extends(lane, parent)
    assert extends(refused, lane)
    assert lane.said_by("user")[-1].startswith("lane:x")
    assert [call.tool for call in result.denied] == ["write_file", "task"]
    assert not (repo / "b.txt").exists()
    assert "lane:y" not in after.text


def test_a_fork_is_resumed_from_where_it_began(model, open_session):
    model.script = in_order(
        calls(task("x", fork=True)), says("FIRST"), says("LATER"), calls(task("more", resume=1))
    )
    session = open_session(lane_controls=True)
    session.run("one")
    session.run("two")
    lane, resumed = model.requests[1], model.requests[4]
    assert extends(resumed, lane)
    assert resumed.said_by("assistant") == ["FIRST"]


def test_a_fork_in_a_worktree_cannot_overwrite_what_its_parent_read_only_in_part(model, repo, open_session):
    put(repo / "a.txt", "line\n" * 50)
    model.script = in_order(
        calls(("read_file", {"file_path": "a.txt", "limit": 2})),
        calls(task("x", fork=True, permission_mode="worktree")),
        calls(write("a.txt"), write("b.txt")),
    )
    open_session(worktree_lanes=True).run("go")
    assert extends(model.requests[2], model.requests[1])
    assert "only part of it" in model.requests[3].results[-2]
    assert (repo / "b.txt").read_text() == "new"


def test_fork_needs_its_flag(model, open_session):
    model.script = in_order(calls(task("x", fork=True)))
    open_session().run("go")
    assert "fork" not in model.requests[0].tools["task"]["parameters"]["properties"]
    assert "--lane-controls" in model.requests[1].results[0]


def test_found_tools_join_later_requests_and_rules_hold(model, open_session):
    search = ("find_tools", {"query": "refunding invoices, or tool_5"})
    model.script = in_order(calls(search), calls(("tool_5", {"amount": 1}), ("tool_9", {"amount": 1})))
    result = open_session(tools=many_tools(), deny=["tool_5"]).run("go")
    first, second, third = model.requests
    assert len(first.raw) < 25_000
    assert "tool_137" in second.tools.keys() - first.tools.keys()
    assert "tool_5" not in second.tools
    assert "RAN 9" in third.results
    assert [call.tool for call in result.denied] == ["tool_5"]


def test_a_lane_finds_tools_too(model, open_session):
    model.script = in_order(calls(task("x")), calls(("find_tools", {"query": "tool_7 tool_8"})))
    open_session(tools=many_tools()).run("go")
    assert model.requests[2].tools.keys() - model.requests[1].tools.keys() == {"tool_7", "tool_8"}


def test_claude_gets_found_tools_by_reference(claude, open_session):
    claude.script = in_order(
        claude_calls("find_tools", {"query": "refund"}, "c1"), then=messages_stream(text_block("ok"))
    )
    open_session(tools=many_tools()).run("go")
    first, second = (
        [tool for tool in r.body["tools"] if not tool.get("defer_loading")] for r in claude.requests
    )
    assert first == second
    assert "tool_137" in [tool["name"] for tool in claude.requests[1].body["tools"]]
    (result,) = claude.requests[1].body["messages"][-1]["content"]
    assert result["content"] == [{"type": "tool_reference", "tool_name": "tool_137"}]


def test_gpt_gets_found_tools_as_an_item(model, open_session):
    search = call_item("c1", query="refund") | {"name": "find_tools"}
    model.script = in_order(responses_stream(search), then=responses_stream(message_item("ok")))
    open_session("responses::gpt-6.2-sol", tools=many_tools()).run("go")
    first, second = model.requests
    assert extends(second, first, "input")
    assert [tool["name"] for tool in second.body["input"][-1]["tools"]] == ["tool_137"]
