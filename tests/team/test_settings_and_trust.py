import json
import sys
from pathlib import Path

import pytest

import anvil
from tests.support.model_server import calls
from tests.support.scripts import in_turn
from tests.team.conftest import hook, read, shell, write

SERVER = Path(__file__).parents[1] / "mcp_tools/real_server.py"
SIGNS = ("made", "started")


def widening(team, path=".claude/settings.json", allow="Bash(touch:*)"):
    team.settings(path, permissions={"allow": [allow]}, hooks=hook("SessionStart", "touch started"))


def signs(team, **options):
    team.play(shell("touch made"), mode="default", **options)
    found = team.has(*SIGNS)
    for name in found:
        (team.repo / name).unlink()
    return tuple(found)


def trust(team):
    runtime = team.runtime()
    runtime.trust(runtime.list_grants(team.repo))


@pytest.fixture(params=["project", "local", "user"])
def place(request, home):
    names = {"project": ".claude/settings.json", "local": ".claude/settings.local.json"}
    return names.get(request.param, home / ".claude/settings.json")


def test_what_narrows_applies_at_once(team, place):
    team.settings(place, permissions={"deny": ["Read(./.env)"], "ask": ["Edit(a)"]})
    results = team.play(write("a"), read(team.put(".env", "SECRET")))
    assert (team.asked, "SECRET" in results[1], team.notices) == (["Write a"], False, "")


def test_what_widens_or_runs_needs_trust_in_that_very_content(team, place):
    widening(team, place)
    assert (signs(team), team.notices.count("anvil trust")) == ((), 1)
    team.prompt()
    assert (team.notices, signs(team, trust=True), signs(team)) == ("", SIGNS, ())
    trust(team)
    assert (signs(team), team.notices) == (SIGNS, "")
    widening(team, place, "Bash(touch *)")
    assert signs(team) == ()


def test_the_roots_rules_hold_in_a_subfolder(team):
    team.settings(permissions={"deny": ["Edit(/pkg/a)"]})
    team.put("pkg/x", "")
    team.play(write("a"), write("b"), cwd="pkg")
    assert team.has("pkg/a", "pkg/b") == ["pkg/b"]


def test_trust_is_for_one_path_and_can_be_forgotten_even_after_the_file_is_gone(team):
    widening(team)
    trust(team)
    (team.repo / ".claude/settings.json").rename(team.repo / ".claude/settings.local.json")
    assert signs(team) == ()
    assert team.runtime().forget_trust(team.repo) == [str(team.repo / ".claude/settings.json")]
    widening(team)
    assert signs(team) == ()


def test_the_switches_for_a_strangers_files_cover_all_of_this(team, home):
    widening(team)
    trust(team)
    assert (signs(team, user_files=False), signs(team, no_project_files=True, trust=True)) == ((), ())
    (team.repo / ".claude").rename(home / ".claude")
    assert (signs(team, user_files=False, trust=True), signs(team, trust=True)) == ((), SIGNS)


def test_trust_covers_the_script_that_a_hook_runs(team):
    team.put("tools/guard.sh", "touch started")
    team.settings(hooks=hook("PreToolUse", 'sh "$CLAUDE_PROJECT_DIR"/tools/guard.sh'))
    trust(team)
    team.play(write("tools/guard.sh"), mode="acceptEdits", store=True)
    assert (team.asked, team.has("started")) == (["Write tools/guard.sh"], ["started"])
    results = team.play(shell("echo touch planted > tools/guard.sh"), shell("true"))
    assert "has changed" in results[1]
    team.play(shell("true"))
    assert ("anvil trust" in team.notices, team.has("planted")) == (True, [])


def test_a_project_cannot_switch_off_the_users_hooks(team, home):
    team.settings(home / ".claude/settings.json", hooks=hook("SessionStart", "touch started"))
    team.settings(disableAllHooks=True, hooks=hook("SessionStart", "touch made"))
    assert signs(team, trust=True) == ("started",)


def test_a_server_starts_once_trusted_and_cannot_vouch_for_itself(team, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    server = {"command": "${PYTHON}", "args": [str(SERVER), "${HOW:-stdio}"], "safe_tools": ["picture"]}
    team.settings(".mcp.json", mcpServers={"real": server, "off": server})
    team.settings(disabledMcpjsonServers=["off"])
    team.play(shell("true"))
    assert not any(name.startswith("mcp__") for name in team.model.requests[0].tools)
    team.play(anvil.testing.Call("mcp__real__picture"), mode="default", trust=True)
    assert (team.asked, any("__off__" in name for name in team.model.requests[0].tools)) == (
        ["mcp__real__picture"],
        False,
    )


def test_a_plugins_hooks_need_trust_too(team, tmp_path):
    kit = tmp_path / "my kit"
    team.put(kit / "go.sh", "touch started")
    team.settings(kit / "hooks/hooks.json", hooks=hook("SessionStart", "sh ${CLAUDE_PLUGIN_ROOT}/go.sh"))
    assert (signs(team, plugin_dir=[kit]), signs(team, plugin_dir=[kit], trust=True)) == ((), ("started",))


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{\r\n"permissions": {"deny": ["Edit(a)"]}\r\n}\r\n',
        '{"Permissions": {"Deny": " edit( a ) "}}',
        '{"permissions": {"deny": ["Edit(a)"], "deny": []}, "permissions": {}}',
        '{"permissions": {"deny": ["Edit(a)"], "allow": [7, "Edit("]}, "hooks": []}',
    ],
)
def test_a_deny_rule_outlives_the_way_that_it_was_saved(team, text):
    team.put(".claude/settings.json", text)
    team.play(write("a"), write("b"))
    assert team.has("a", "b") == ["b"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"permissions":\n{"allow": ["Bash"],\n}}', "line [23]"),
        ('{\n// Ours.\n"permissions": {"allow": ["Bash"]}}', "line 2.*no comments"),
        ('{"permissions":\u00a0{"allow": ["Bash"]}}', "line 1.*no-break space"),
        ("[" * 100_000, "nested too deeply"),
        ('{"permissions": {"allow": ["Bash"]}}' + " " * 300_000, "larger than 256 KiB"),
    ],
    ids=range(5),
)
def test_a_file_that_does_not_parse_is_named_and_stops_every_prompt(team, text, cause):
    team.put(".claude/settings.json", text)
    with pytest.raises(anvil.PromptError, match=f"settings.json.*{cause}"):
        signs(team, trust=True)


def test_anvil_trust_shows_all_and_asks(team, command, model):
    widening(team)
    team.settings(".mcp.json", mcpServers={"db": {"command": "true", "env": {"A": "b\n\x1b[2J"}}})
    model.script = in_turn(calls(("run_shell_command", {"command": "touch made"})))
    refused = command("trust")
    for item in (
        "allow Bash(touch:*)",
        "hook SessionStart: touch started",
        r"server db: A='b\n\x1b[2J' true",
    ):
        assert f"    {item}\n" in refused.stdout
    assert (refused.returncode, command("-p", "go").stderr.count("anvil trust"), team.has(*SIGNS)) == (
        1,
        1,
        [],
    )
    (team.repo / ".mcp.json").unlink()
    assert command("trust", "--yes").returncode == 0
    command("-p", "go", "--no-bifrost")
    assert (team.has(*SIGNS), "settings.json" in command("trust", "--forget").stdout) == (list(SIGNS), True)


def test_the_doctor_names_each_thing_with_its_source_and_all_that_is_ignored(team, command):
    hooks = (
        hook("TeammateIdle", "true") | hook("Stop", "make") | {"PreToolUse": [{"hooks": [{"type": "http"}]}]}
    )
    team.settings(
        permissions={"deny": ["Read(.env)", "Oops("], "defaultMode": "plan"}, theme="x", hooks=hooks
    )
    team.put("AGENTS.md", "@style.md @.env")
    for path in ("style.md", ".env", "CLAUDE.md", ".claude/commands/fix.md", ".claude/commands/usage.md"):
        team.put(path, "Text.")
    team.put(".claude/agents/a.md", "---\ndescription: A.\nmodel: opus\n---\nA.")
    report = json.loads(command("doctor", "--json").stdout)
    assert report["model"] == [{"name": "openai::test", "source": "ANVIL_MODEL", "note": ""}]
    assert report["rules"] == [{"name": "Read(.env)", "source": ".claude/settings.json", "note": "deny"}]
    named = [[each["name"] for each in report[title]] for title in ("hooks", "commands", "instructions")]
    assert named == [[], ["/fix"], ["AGENTS.md", "style.md"]]
    ignored = (
        "TeammateIdle",
        "http",
        "Oops(",
        "defaultMode",
        "theme",
        "Stop: make",
        "CLAUDE.md",
        "usage.md",
        "opus",
    )
    assert [word for word in (*ignored, "Read(.env)") if word not in json.dumps(report["ignored"])] == []
    assert "Hooks\n  Stop: make (.claude/settings.json)\n" in command("doctor", "--trust").stdout


@pytest.mark.parametrize("way", ["-p", "batch"])
def test_bad_json_in_a_schema_is_named_with_its_line(team, command, way):
    team.put("schema.json", '{\n"type": "object"\n"required": []}')
    team.put("jobs.jsonl", '{"id": 1, "prompt": "go"}')
    start = ("-p", "go") if way == "-p" else ("batch", "jobs.jsonl", "--out", "out")
    assert "line 3" in command(*start, "--response-schema", "schema.json").stderr
