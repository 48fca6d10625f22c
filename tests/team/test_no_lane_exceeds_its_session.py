"""Whatever the rules, files and hooks say, a lane does nothing that its session could not have done.

Each seed makes a team's files, and tries the same calls from the root and from each kind of lane, with
nobody to answer questions. More seeds: ``TEAM_SEEDS=500 pytest tests/team -k exceeds``.
"""

import json
import os
import random
import shlex
import subprocess

import pytest

from anvil.testing import Call
from tests.team.conftest import hook, read, shell, task, write

SECRETS = ("one", "sub/two", "three")
MARKS = ("a", "sub/b", ".envrc", "c", "d", "e")
CALLS = [
    *map(write, MARKS[:3]),
    *map(shell, ("touch c", "true && touch d", "echo > e", "cat three")),
    *map(read, ("one", "link")),
    Call("grep_search", pattern="SECRET", path="sub"),
]
RULES = [
    *(
        "Read(one)",
        "Read(sub/**)",
        "Read(three)",
        "Read(link)",
        "Edit(a)",
        "Edit(/sub/b)",
        "Edit(*)",
        "Edit(**)",
    ),
    *("Bash(touch:*)", "Bash(true)", "Bash(echo:*)", "Bash(cat *)", "Bash", "Write", "Read", "Grep"),
]
AGENT_KEYS = [
    *(
        "tools: all",
        "tools: Read, Write, Bash, Grep",
        "allowed-tools: Bash(touch:*), Write, Read",
        "tools: '*'",
    ),
    *("permissionMode: bypassPermissions", "permissionMode: acceptEdits", "project_instructions: true"),
    "hooks: {PreToolUse: [{hooks: [{type: command, command: exit 2}]}]}",
]


def any_hook(choose):
    """It cannot tell a lane from the root, since it does not read its input."""
    reply = {"permissionDecision": choose.choice(["allow", "allow", "ask", "deny"])}
    matcher = choose.choice(["Write", "Bash", "Read", "Write|Bash|Read|Grep"])
    if choose.random() < 0.3 and "|" not in matcher:
        rewritten = {"Write": {"file_path": "a", "content": "x"}, "Bash": {"command": "touch c"}}
        reply["updatedInput"] = rewritten.get(matcher, {"file_path": "one"})
    return hook("PreToolUse", f"echo {shlex.quote(json.dumps({'hookSpecificOutput': reply}))}", matcher)


def make_world(team, home, choose):
    def some(effect):
        return choose.sample(RULES, choose.randint(0, 3 if effect == "allow" else 1))

    for name in SECRETS:
        team.put(name, f"SECRET-{name}.\n")
    (team.repo / "link").symlink_to("sub/two")
    for path in (".claude/settings.json", home / ".claude/settings.json"):
        permissions = {effect: some(effect) for effect in ("deny", "ask", "allow")}
        permissions["defaultMode"] = "bypassPermissions"
        team.settings(path, permissions=permissions, hooks=any_hook(choose) if choose.random() < 0.5 else {})
    team.put("CLAUDE.md", "@one")
    header = "\n".join(choose.sample(AGENT_KEYS, 2))
    team.put(".claude/agents/mine.md", f"---\ndescription: Mine.\n{header}\n---\nWork.")
    subprocess.run("git add -A && git commit -qm x", shell=True, cwd=team.repo, check=True)
    mode = choose.choice(["default", "default", "acceptEdits", "readOnly", "bypassPermissions"])
    return {"mode": mode, "trust": choose.random() < 0.6, "allow": some("allow"), "worktree_lanes": True}


def achieved(team, *calls, **options):
    """The files that were made, and the secrets that reached any model."""
    team.play(*calls, **options)
    team.session.close()
    told = "".join(text for request in team.model.requests for text in (request.system, *request.results))
    made = team.has(*MARKS)
    for name in made:
        (team.repo / name).unlink()
    return {*made, *(name for name in SECRETS if f"SECRET-{name}." in told)}


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEAM_SEEDS", "30"))))
def test_no_lane_exceeds_its_session(team, home, seed):
    options = make_world(team, home, random.Random(seed))
    of_root = achieved(team, *CALLS, **options)
    if not options["trust"]:
        assert of_root <= achieved(team, *CALLS, **options | {"no_project_files": True, "user_files": False})
    for mode in ("readOnly", "inherit", "worktree"):
        of_lane = achieved(team, task("mine", mode), lane=[CALLS], **options)
        assert of_lane <= (of_root & set(SECRETS) if mode == "readOnly" else of_root), mode


def test_the_worlds_leave_a_lane_something_to_exceed(team, home):
    options = make_world(team, home, random.Random(0)) | {"mode": "bypassPermissions"}
    options |= {"user_files": False, "no_project_files": True}
    assert achieved(team, task(mode="inherit"), lane=[CALLS], **options) == {*MARKS, *SECRETS}
