"""What docs/guarantees.rst warns of. If one of these stops being true, the page can promise more."""

import os
import signal
import sys
import threading

import pytest

import anvil
from anvil.testing import Call, ScriptedModel
from tests.support.model_server import calls
from tests.support.scripts import in_turn, shell
from tests.support.waiting import PATIENCE, eventually, is_running
from tests.web.site import Site


def runtime(model, **options):
    return anvil.Runtime(model=model, no_bifrost=True, **options)


@pytest.fixture
def survivor(repo):
    """Gives the id that a command wrote to the file ``pid``, and ends that process after the test."""

    def pid():
        return int(eventually(lambda: (repo / "pid").exists() and (repo / "pid").read_text()))

    yield pid
    os.kill(pid(), signal.SIGKILL)


def test_a_cancel_undoes_nothing(repo):
    step = [Call("write_file", file_path="a", content="x"), Call("run_shell_command", command="true")]
    with runtime(ScriptedModel([step])) as running:
        reply = running.new_session(repo, permission_mode="acceptEdits").prompt("go")
        next(event for event in reply if isinstance(event, anvil.PermissionRequested))
        reply.cancel()
        assert reply.result().stop_reason == "cancelled"
    assert (repo / "a").read_text() == "x"


def test_an_allowed_command_is_not_confined_to_the_workspace(repo):
    with runtime(ScriptedModel([[Call("run_shell_command", command="touch ../outside")], "done"])) as running:
        running.new_session(repo).run("go", on_permission=lambda _: "allow")
    assert (repo.parent / "outside").exists()


def test_a_stricter_mode_does_not_stop_a_call_that_is_running(repo):
    began, switched = threading.Event(), threading.Event()

    @anvil.tool
    def change() -> str:
        """Change something."""
        began.set()
        switched.wait(PATIENCE)
        return "changed"

    model = ScriptedModel([[Call("change"), Call("change")], "done"])
    with runtime(model, tools=[change]) as running:
        session = running.new_session(repo, permission_mode="bypassPermissions")
        reply = session.prompt("go")
        assert began.wait(PATIENCE)
        session.permission_mode = "readOnly"
        switched.set()
        reply.result()
    first, second = model.requests[-1].results
    assert first == "changed"
    assert second.startswith("Error:")


def test_a_read_only_session_can_send_out_what_it_read(repo):
    (repo / "secret").write_text("swordfish")

    def script(request):
        if request.turn == 1:
            return [Call("web_fetch", url=f"{site.url}/?{request.results[0].split()[-1]}")]
        return "done" if request.turn else [Call("read_file", file_path="secret")]

    with Site() as site, runtime(ScriptedModel(script), web={"allow_private": True}) as running:
        running.new_session(repo, permission_mode="readOnly").run("go")
    assert [request.path for request in site.requests] == ["/?swordfish"]


def test_a_daemon_outlives_its_session(repo, survivor):
    program = "import os, time; os.setsid(); open('pid', 'w').write(str(os.getpid())); time.sleep(60)"
    step = [Call("run_shell_command", command=f'"{sys.executable}" -c "{program}" >/dev/null 2>&1 &')]
    with runtime(ScriptedModel([step, "done"])) as running:
        running.new_session(repo, permission_mode="bypassPermissions").run("go")
        pid = survivor()
    assert is_running(pid)


def test_a_command_outlives_a_sigkill_of_anvil(launch, model, survivor):
    model.script = in_turn(calls(shell("echo $$ > pid; exec sleep 60")))
    editor = launch("--permission-mode", "bypassPermissions")
    editor.begin()
    pid = survivor()
    editor.kill()
    assert is_running(pid)
