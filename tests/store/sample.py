"""Has the real product store a session with a little of everything, and saves it as this format's fixture.

    python -m tests.store.sample

Run it once for each new format. It refuses to replace a fixture.
"""

import contextlib
import subprocess
import sys
from pathlib import Path

import anvil
from anvil.store.schema import APPLICATION_ID, MIGRATIONS
from tests.store.stored import journal, scratch_world, sql, watching_editor
from tests.support.model_server import Refusal, calls, delta, says
from tests.support.scripts import lane_of, read, shell, task, write
from tests.support.waiting import PATIENCE, eventually

FIXTURES = Path(__file__).parent / "fixtures"
NEWEST = FIXTURES / f"format-{len(MIGRATIONS)}.sql"

WRITERS = ("first", "second")
SERVER = FIXTURES.parents[1] / "mcp_tools/real_server.py"
MCP = {"name": "real", "command": sys.executable, "args": [str(SERVER), "stdio"], "env": []}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
PROMPT = [
    {"type": "text", "text": "Greet the world: 世界"},
    {"type": "image", "mimeType": "image/png", "data": PIXEL},
    {"type": "resource_link", "uri": "file:///project/README", "name": "README"},
    {"type": "resource", "resource": {"uri": "file:///project/notes", "text": "Be brief."}},
]


def replies():
    plan = "update_plan", {"plan": [{"step": "Greet", "status": "in_progress"}]}
    edit = "edit", {"file_path": "hello.txt", "old_string": "hello", "new_string": "hello, world"}
    signed = delta(tool_calls=[{"index": 0, "extra_content": {"google": {"thought_signature": "SIGNED"}}}])
    provider_data = delta(
        reasoning="One file.", reasoning_details=[{"type": "reasoning.encrypted", "data": "SEALED"}]
    )
    yield calls(
        task("review", "brief"), plan, write("hello.txt", "hello\n"), edit, ("mcp__real__picture", {})
    )
    yield calls(read("long.txt"), read("missing.txt"))  # The lane, which is then told to answer.
    yield Refusal(413, "Too many tokens.")
    yield says("It looks fine.")
    yield says("Greeted.")
    yield Refusal(400, "This model takes no images.")
    yield says("No JSON.")
    yield Refusal(404, "The model has gone.")
    yield Refusal(404, "It has not come back.")
    yield calls(*(task(name, permission_mode="worktree") for name in WRITERS))
    yield says("One has landed.")
    yield calls(write("undone.txt"), shell("touch undone.too"))
    yield Refusal(400, {"error": {"message": "Against the policy.", "code": "content_filter"}})
    yield says("THE SUMMARY")
    first, *rest = calls(shell("echo done"), shell("touch started; sleep 1"), write("never.txt"))
    yield [provider_data, first, signed, *rest]


def writer(request):
    """Both create one file. The second gets its change back, and its provider then stops it."""
    if request.turn > 1:
        return Refusal(403, {"error": {"message": "Stopped.", "code": "misalignment_policy_violation"}})
    return says("Written.") if request.turn else calls(write("shared.txt", lane_of(request)))


def produce(folder, server):
    (project := folder / "project").mkdir()
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    (project / "long.txt").write_text("word " * 300)
    (agents := project / ".agents/agents").mkdir(parents=True)
    (agents / "brief.md").write_text("---\ndescription: Reviews.\nmax_turns: 2\n---\nReview.")
    (skill := project / ".agents/skills/brief").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\ndescription: Be brief.\n---\nBe brief.")
    (commands := project / ".agents/commands").mkdir()
    (commands / "finish.md").write_text("Now !`echo finish`.")
    with watching_editor(project, "--check", "true", "--worktree-lanes") as editor:
        script = replies()
        server.script = lambda request: writer(request) if lane_of(request) in WRITERS else next(script)
        editor.open(additionalDirectories=[str(agents)], mcpServers=[MCP])
        session = {"sessionId": editor.session}
        editor.call("session/set_config_option", configId="model_selection", value="openai::gpt-5", **session)
        editor.call("session/set_config_option", configId="reasoning_effort", value="high", **session)
        editor.call("session/prompt", prompt=PROMPT, **session)
        schema = {"anvil": {"structuredOutput": {"schemaName": "answer", "schema": {"type": "string"}}}}
        editor.begin("/brief And the picture?", _meta=schema).exception(PATIENCE)
        editor.call("session/close", **session)
        with anvil.Runtime(store=True, no_bifrost=True) as runtime, contextlib.suppress(anvil.PromptError):
            runtime.load_session(editor.session).resume().result()
        editor.load(editor.session, "session/resume")
        editor.choose = lambda params: "allow"
        editor.prompt("Have two lanes write one file.")
        editor.begin("Write what I will take back.").exception(PATIENCE)
        for command in "/undo all", "/redo", "/undo all":
            editor.prompt(command)
        editor.prompt("/compact")
        editor.call("session/set_mode", modeId="acceptEdits", **session)
        editor.begin("/finish")
        eventually((project / "started").exists)
        editor.kill()


def dump():
    yield f"PRAGMA application_id = {APPLICATION_ID};"
    yield f"PRAGMA user_version = {len(MIGRATIONS)};"
    for kind, name, definition in sql("SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL"):
        yield f"{definition};"
        for row in sql(f"SELECT * FROM {name}") if kind == "table" else ():
            yield f"INSERT INTO {name} VALUES ({', '.join(map(literal, row))});"


def literal(value):
    if isinstance(value, bytes):
        return f"CAST({literal(value.decode())} AS BLOB)"
    return sql("SELECT quote(?)", value)[0][0]


def main():
    with scratch_world() as (folder, server):
        produce(folder, server)
        text = "".join(f"{line}\n" for line in dump()).replace(str(folder), "")
        ((session,),) = sql("SELECT id FROM sessions")
        records = journal(session).read_text(encoding="utf-8").replace(str(folder), "")
    for path, content in (NEWEST, text), (NEWEST.with_suffix(".jsonl"), records):
        with path.open("x", encoding="utf-8") as fixture:
            fixture.write(content)


if __name__ == "__main__":
    main()
