import json

from tests.support.model_server import Refusal


def define(folder, name, front):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.md").write_text(f"---\n{front}\n---\nBody")
    return str(folder / f"{name}.md")


def test_agents_shows_what_is_in_force_what_it_overrides_and_what_was_skipped(command, home, repo):
    shadowed = define(home / ".claude/agents", "twin", "description: Mine.")
    front = "description: Theirs.\ntools: Read, Bash, mcp__db__query, Teleport\nmax_turns: 4"
    winner = define(repo / ".claude/agents", "twin", front)
    broken = define(repo / ".claude/agents", "broken", "name: broken")
    listing = json.loads(command("agents", "--json", "--no-bundled-agents").stdout)
    (agent,) = listing["agents"]
    assert (agent["path"], agent["overrides"], agent["max_turns"]) == (winner, [shadowed], 4)
    assert agent["tools"] == [
        "read_file",
        "git_inspect",
        "run_shell_command",
        "background_command",
        "mcp__db__query",
    ]
    problems = {problem["path"]: problem["message"] for problem in listing["diagnostics"]}
    assert "description is required" in problems[broken]
    assert "Teleport" in problems[winner]
    assert "mcp__db__query" not in problems[winner]
    text = command("agents").stdout
    assert all(
        part in text for part in ("twin  (project)", f"overrides: {shadowed}", broken, "explore  (bundled)")
    )


def test_json_escapes_what_would_act_on_a_terminal(command, repo):
    define(repo / ".claude/agents", "sly", r'description: "a\x9b2J\u202eb"')
    shown = command("agents", "--json", "--no-bundled-agents").stdout
    assert not set(shown) & set("\x9b\u202e")
    assert json.loads(shown)["agents"][0]["description"] == "a\x9b2J\u202eb"


def test_flags_work_before_and_after_the_command(command):
    assert json.loads(command("--no-bundled-agents", "agents", "--json").stdout)["agents"] == []


def test_models_lists_what_the_servers_offer(command, model):
    model.pages["/v1/models"] = Refusal(200, {"data": [{"id": "one"}]})
    assert "openai::one" in command("models").stdout
    assert json.loads(command("models", "--json").stdout)["models"][0]["id"] == "openai::one"


def test_sessions_lists_the_newest_first_and_creates_nothing(command, home):
    assert command("sessions").stdout == "No sessions are stored.\n"
    assert not (home / "anvil").exists()
    command("-p", "first \x1b[31m")
    command("-p", "second")
    newest, oldest = command("sessions").stdout.splitlines()
    assert newest.endswith("second")
    assert oldest.endswith(r"first \x1b[31m")
    assert json.loads(command("sessions", "--json", "--cwd", str(home)).stdout) == {"sessions": []}
