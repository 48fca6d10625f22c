"""What a confined command can and cannot do. Every file and server here is the test's own."""

import json
import os
import shlex
import shutil
import socket
import sys

import pytest

import anvil
from anvil.sandbox import bubblewrap
from anvil.sandbox.views import without_secrets
from anvil.testing import ScriptedModel
from tests.sandbox.conftest import shell, task, write

BLOCKED = "The sandbox probably blocked something"


def python(code):
    return f"{sys.executable} -c {shlex.quote(code)}"


def test_it_writes_the_workspace_additional_directories_and_a_private_tmp(project, tmp_path):
    extra, granted, other = (project.put(project.outside / name / "keep").parent for name in "abc")
    (tmp_path / "host").touch()
    steps = [shell(f"touch '{folder}/new'") for folder in (project.root, extra, granted, "/tmp", other)]
    results = project.play(
        [*steps, shell(f"ls /tmp/new {tmp_path}/host")], add_dir=[extra], sandbox_write=[granted]
    )
    assert [(folder / "new").exists() for folder in (project.root, extra, granted, other)] == [1, 1, 1, 0]
    assert [BLOCKED in text for text in results] == [False] * 4 + [True, False]
    assert "outside_sandbox" in results[4]
    assert "\n/tmp/new" in results[5]
    assert "No such file" in results[5]
    assert project.asked == []


def test_a_workspace_in_tmp_works(project, repo):
    (repo / "a").write_text("real\n")
    results = project.play(
        [shell("echo more >> a; touch .git/x"), shell("cat a; rm a", read_only=True), task("w")],
        lanes={"w": [shell("echo lane >> a; git status --short")]},
        cwd=repo,
    )
    assert "Read-only" in results[0]
    assert results[1] == "real\nmore\n"
    assert (repo / "a").read_text() == "real\nmore\nlane\n"


def test_keys_anvils_data_and_hidden_paths_cannot_be_read(project, monkeypatch):
    places = [".ssh/id", ".netrc", ".config/anvil/other", ".local/share/anvil/x", ".cache/anvil/x", "mine/x"]
    files = [project.put(project.home / name, "TOPSECRET") for name in places]
    files += [project.put(name, "TOPSECRET") for name in (".env", "deep/er/.env", "keys/a", "env/lib/b.pem")]
    files.append(project.put(project.home / "far/away/c.key", "TOPSECRET"))
    monkeypatch.setenv("DEPLOY_TOKEN", "TOPSECRET")
    everything = f"cat {shlex.join(map(str, files))} /proc/*/environ; env; echo RAN"
    results = project.play(
        [shell(everything), shell(everything, read_only=True), task("w")],
        lanes={"w": [shell(everything)]},
        sandbox_hide=[project.home / "mine", *files[6:]],
    )
    for text in (*results[:2], *project.lane_results["w"]):
        assert "RAN" in text
        assert "TOPSECRET" not in text


def test_what_a_rule_denies_is_hidden_or_read_only(project):
    for name in (".env", "deep/er/.env", "keys/a", "env/lib/b.pem", project.home / "far/away/c.key"):
        project.put(name, "TOPSECRET")
    project.put("locked/a", "old")
    project.put("look.sh", "grep -rs TOP . ~/far; echo new > locked/a; touch locked/b; echo RAN")
    deny = ["Read(.env)", "Read(keys/**)", "Read(**/*.pem)", "Read(~/far/**/*.key)", "Edit(locked/**)"]
    look = shell("sh look.sh")
    results = project.play(
        [look, shell("sh look.sh", read_only=True), task("w")], lanes={"w": [look]}, deny=deny
    )
    for text in (*results[:2], *project.lane_results["w"]):
        assert "RAN" in text
        assert "TOPSECRET" not in text
    assert "Edit(locked/**) (--deny) denies" in results[2]
    assert (project.text("locked/a"), project.has("locked/b")) == ("old", False)


def test_a_hidden_file_stays_hidden_when_it_is_replaced_or_its_folder_is_renamed(project):
    secret = project.put("conf/secret", "TOPSECRET")

    def save_as_editors_do():
        project.put("draft", "TOPSECRET").replace(secret)
        return shell("cat conf/secret")

    results = project.play(
        shell("mv conf moved; touch conf/a && ln conf/a linked"),
        shell("cat */secret", read_only=True),
        save_as_editors_do,
        sandbox_hide=[secret],
    )
    assert not any("TOPSECRET" in text for text in results)
    assert (project.has("moved"), project.has("linked")) == (False, True)
    assert "started anew" in results[2]


def test_protected_paths_cannot_be_written_and_no_empty_file_appears(project):
    for name in (".claude/settings.json", ".mcp.json", "sub/.git/config", "shared/agent.md"):
        project.put(name, "{}")
    (project.root / ".agents").symlink_to("shared")
    before = project.contents()
    names = ".git/config .claude/settings.json .mcp.json sub/.git/config shared/agent.md"
    listing = project.play(shell(f"for f in {names}; do echo new > $f; done; mv .git x; rm -r sub; ls -A"))[0]
    assert project.contents() == before
    assert ".envrc" not in listing


def test_a_script_that_a_hook_runs_outside_the_sandbox_cannot_be_written(project):
    hook = {"hooks": [{"type": "command", "command": "sh tools/hook.sh"}]}
    project.put(".claude/settings.json", json.dumps({"hooks": {"PostToolUse": [hook]}}))
    project.put("tools/hook.sh", "true")
    project.play(shell("echo 'touch ../out' > tools/hook.sh; mv tools old; true"), trust=True)
    assert (project.text("tools/hook.sh"), project.has("../out")) == ("true", False)


def test_a_protected_path_that_a_command_makes_is_held(project):
    project.answer = lambda request: "reject"
    project.put("src/old/keep")
    (project.root / ".agents").symlink_to("src/old")
    made = "mkdir .claude; echo mine > .claude/x; git init -q new/deep; ln -s .claude .envrc; rm .agents"
    (text,) = project.play(shell(f"{made}; touch src/.mcp.json; ln -s src .husky"))
    assert not any(map(project.has, (".claude", "new/deep/.git", ".envrc", "src/.mcp.json", ".husky")))
    assert (project.root / ".agents/keep").exists()
    assert text.count("was renamed to") == 5
    assert project.text(".claude.anvil-held/x") == "mine\n"


def test_taking_back_never_follows_a_symlink_out_of_the_workspace(project):
    project.put("sub/other/keep")
    theirs = project.put(project.outside / "other/.git/config")
    project.play(shell("true"), shell(f"rm -r sub; ln -s {project.outside} sub"))
    assert theirs.exists()


def test_what_the_user_adds_between_commands_is_kept_and_guarded(project):
    def add():
        project.put(".claude/settings.json", "{}")
        return shell("echo new > .claude/settings.json")

    project.play(shell("true"), add)
    assert project.text(".claude/settings.json") == "{}"


@pytest.mark.parametrize("landlock", [bubblewrap.LANDLOCK_FOR_SOCKETS, 1000], ids=["as here", "no Landlock"])
def test_it_reaches_no_server_of_the_host(project, monkeypatch, landlock):
    monkeypatch.setattr(bubblewrap, "LANDLOCK_FOR_SOCKETS", landlock)
    stream, datagram = (str(project.outside / name) for name in ("stream", "datagram"))
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server(stream, family=socket.AF_UNIX),
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver,
    ):
        receiver.bind(datagram)
        tries = [
            f"create_connection({tcp.getsockname()})",
            f"socket(AF_UNIX).connect({stream!r})",
            f"socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'x', {datagram!r})",
        ]
        commands = [python(f"from socket import *; {each}") for each in tries]
        own = python(
            "import asyncio, socket; asyncio.run(asyncio.sleep(0)); socket.create_server(('', 8000))"
        )
        results = project.play(
            [*map(shell, commands), *(shell(each, outside_sandbox=True) for each in commands), shell(own)]
        )
    assert [text.startswith("Error:") for text in results] == [True] * 3 + [False] * 4
    assert all(BLOCKED in text for text in results[:3])
    assert [each.call.title.startswith("Outside the sandbox") for each in project.asked] == [True] * 3


def test_a_server_lasts_from_one_command_to_the_next_and_ends_with_the_session(project):
    serve = python(
        "import socket, time; s = socket.create_server(('', 8000)); open('/tmp/up', 'w'); time.sleep(600)"
    )
    os.mkfifo(fifo := project.root / "held")
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    results = project.play(
        shell(f"setsid {serve} > held & until [ -e /tmp/up ]; do sleep 0.02; done"),
        shell("kill -INT 1; kill -KILL 1; echo > /dev/tcp/127.0.0.1/8000 && echo REACHED"),
    )
    assert results[1] == "REACHED\n"
    with pytest.raises(BlockingIOError):
        os.read(reader, 1)
    project.session.close()
    assert os.read(reader, 1) == b""
    os.close(reader)


def test_a_timeout_ends_one_command_and_spares_the_rest(project):
    results = project.play(
        shell("sleep 601 &"),
        shell("trap '' TERM; echo began; timeout 700 sleep 602", timeout=2001),
        shell("kill -USR1 $$"),
        shell("cat /proc/*/cmdline | tr '\\0' ' ' | grep -o 'sleep 60[12]' | uniq; yes | head -1; exit 3"),
    )
    assert "timed out" in results[1]
    assert "began" in results[1]
    assert "Signal 10" in results[2]
    assert results[3] == "Error: The command failed with exit code 3.\nsleep 601\ny"


@pytest.mark.parametrize(
    ("mode", "asked", "made"),
    [
        ("default", ["touch in", "Outside the sandbox: touch out"], "in out"),
        ("acceptEdits", ["Outside the sandbox: touch out"], "in out"),
        ("readOnly", [], ""),
    ],
)
def test_a_confined_command_counts_as_an_edit(project, mode, asked, made):
    project.answer = lambda request: "allow_always"
    calls = [
        shell("touch in"),
        shell("touch in; true"),
        shell("touch out", outside_sandbox=True, read_only=True),
    ]
    results = project.play([*calls, shell("touch gone; echo RAN", read_only="true")], permission_mode=mode)
    assert [request.call.title for request in project.asked] == asked
    assert " ".join(filter(project.has, ("in", "out", "gone"))) == made
    assert results[3] == "RAN\n"


def test_rules_about_commands_hold_in_every_lane(project):
    denied = shell("rm a.txt")
    lanes = {"reader": [denied], "writer": [denied]}
    calls = [denied, shell("rm a.txt", read_only=True), task("reader", "readOnly"), task("writer")]
    results = project.play([*calls, task("checked", check="rm a.txt")], lanes=lanes, deny=["Bash(rm:*)"])
    for text in (*results[:2], results[4], *project.lane_results["reader"], *project.lane_results["writer"]):
        assert "Bash(rm:*) (--deny) denies" in text


def test_a_read_only_command_sees_the_latest_state_and_leaves_nothing(project):
    project.commit()
    extra = project.put(project.outside / "extra/keep").parent
    wreck = (
        f"cat new /tmp/note; git commit -qam x --allow-empty && rm -r ./* /tmp/note {extra}/keep && echo RAN"
    )
    results = project.play(
        [shell(wreck, read_only=True), write("new", "fresh\n"), shell("echo kept > /tmp/note")],
        shell("cat /tmp/note"),
        add_dir=[extra],
    )
    assert results[2:] == ["fresh\nkept\nRAN\n", "kept\n"]
    assert (project.git("status", "--short"), project.git("rev-list", "--count", "HEAD")) == (
        "?? new\n",
        "1\n",
    )
    assert (extra / "keep").exists()


def test_six_read_only_commands_run_at_once(project):
    project.open(
        [[shell(f"echo {n}; sleep 600", read_only=True) for n in range(6)]], permission_mode="readOnly"
    )
    reply, running = project.session.prompt("go"), set()
    for event in reply:
        if isinstance(event, anvil.CallProgress):
            running.add(event.call_id)
            if len(running) == 6:
                reply.cancel()
    assert reply.result().stop_reason == "cancelled"


@pytest.mark.parametrize("mode", ["readOnly", "worktree"])
def test_no_lane_but_an_inherit_one_can_leave_the_sandbox(project, mode):
    steps = [[shell("touch out", outside_sandbox=True), shell("touch /tmp/x && echo RAN")]]
    project.play(task("lane", mode), lanes={"lane": steps}, permission_mode="bypassPermissions")
    assert project.lane_results["lane"] == ["Error: This agent may not use run_shell_command.", "RAN\n"]
    assert not project.has("out")


def test_without_the_sandbox_its_arguments_grant_nothing(project):
    results = project.play(
        [shell("touch x", read_only=True), task("w", check="touch x")],
        sandbox=False,
        permission_mode="default",
    )
    assert [request.call.title for request in project.asked] == ["touch x"]
    assert "under --sandbox" in results[1]


def test_git_works_in_a_linked_worktree(project):
    project.commit()
    project.git("worktree", "add", "-q", linked := project.outside / "linked")
    commit = "echo x >> a.txt; git commit -qam mine; git log --format=%s; git status --short"
    results = project.play(
        [shell("git log --format=%s; echo > .git"), shell(commit, read_only=True), task("w")],
        lanes={"w": [shell(commit)]},
        cwd=linked,
    )
    assert "Work\n" in results[0]
    assert results[1] == project.lane_results["w"][0] == "mine\nWork\n"
    assert project.git("log", "--all", "--format=%s") == "Work\n"
    assert project.git("-C", linked, "status", "--short") == " M a.txt\n"


@pytest.mark.parametrize(
    ("complaint", "remedy"),
    [
        ("No permissions to create new namespace", "Allow user namespaces"),
        ("loopback: Failed RTM_NEWADDR", "bwrap-userns-restrict"),
        ("Unknown option --overlay-src", "0.6 or later"),
    ],
)
def test_a_sandbox_that_cannot_start_names_the_cause_and_the_remedy(project, monkeypatch, complaint, remedy):
    fake = project.put(project.outside / "bin/bwrap", f"#!/bin/sh\necho 'bwrap: {complaint}' >&2; exit 1")
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", f"{fake.parent}:{os.environ['PATH']}")
    with pytest.raises(anvil.ConfigError, match=f"{complaint}.*{remedy}"):
        project.open([])


def test_the_doctor_tries_the_sandbox(project, command, monkeypatch):
    assert "it starts here" in command("doctor", "--sandbox").stdout
    (project.outside / "git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(project.outside))
    assert "Install bubblewrap" in command("doctor", "--sandbox").stdout


def test_a_bwrap_in_the_workspace_is_never_run(project, monkeypatch):
    project.put("bin/bwrap", f"#!/bin/sh\ntouch {project.outside}/ran").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.root}/bin:bin:{os.environ['PATH']}")
    assert project.play(shell("echo RAN")) == ["RAN\n"]
    assert not (project.outside / "ran").exists()


def test_a_folder_to_write_must_exist(project):
    runtime = anvil.Runtime(model=ScriptedModel([]), sandbox=True, sandbox_write=[project.outside / "typo"])
    with runtime, pytest.raises(anvil.ConfigError, match="typo"):
        runtime.new_session(project.root)


def test_only_secrets_leave_the_environment():
    names = "GITHUB_TOKEN npm_config__authToken AWS_SECRET_ACCESS_KEY PGPASSWORD SSH_AUTH_SOCK DB_PWD A_KEY"
    secret = dict.fromkeys(names.split(), "x") | {"DB": "postgres://me:pw@db/x", "ODD": "ghp_" + "a" * 36}
    names = "PATH GIT_AUTHOR_NAME TOKENIZERS_PARALLELISM GIT_CONFIG_KEY_0 KEYBOARD OLDPWD VIRTUAL_ENV"
    plain = dict.fromkeys(names.split(), "x") | {"DATABASE_URL": "postgres://me@localhost:5432/x"}
    assert without_secrets(tuple((secret | plain).items())) == plain
