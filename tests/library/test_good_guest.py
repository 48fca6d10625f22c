"""Each test is a host program in a process of its own, so that it can see all that Anvil leaves behind."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.model_server import HOLD, calls
from tests.support.scripts import in_turn, read, shell, task
from tests.support.waiting import is_running


@pytest.fixture
def host(repo, model):
    def run(program):
        command = [sys.executable, "-W", "error::ResourceWarning", "-c", textwrap.dedent(program)]
        done = subprocess.run(command, cwd=repo, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run


def test_importing_starts_nothing_and_loads_nothing_heavy(host, home):
    program = """
        import logging, sys, threading, anvil, anvil.testing
        from anvil import *
        assert {*anvil.__all__} <= {*dir(anvil)} & {*globals()}
        heavy = {"asyncio", "httpx", "mcp", "jsonschema", "sqlite3", "rich", "ruamel.yaml", "numpy"}
        print(threading.active_count(), heavy & set(sys.modules), logging.root.handlers)
    """
    assert host(program) == "1 set() []"
    assert not (home / "anvil").exists()


def test_close_in_mid_prompt_leaves_no_thread_process_descriptor_or_setting(host, model, tmp_path):
    step = calls(shell("sleep 100 & echo started"), read("x"), task(0), task(1))
    model.script = in_turn(step, lanes=lambda name, request: [HOLD])
    program = f"""
        import logging, os, signal, threading, anvil, psutil, pykka

        def state():
            me = psutil.Process()
            signals = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
            return (threading.enumerate(), me.num_fds(), me.children(recursive=True), os.getcwd(),
                    dict(os.environ), signals, logging.root.handlers[:], pykka.ActorRegistry.get_all())

        class Bystander(pykka.ThreadingActor):
            use_daemon_thread = True

        Bystander.start()
        before = state()
        with anvil.Runtime(store=True, no_bifrost=True, trace_jsonl={str(tmp_path / "trace")!r}) as runtime:
            reply = runtime.new_session(permission_mode="bypassPermissions").prompt("go")
            lanes = (event for event in reply if isinstance(event, anvil.LaneStarted))
            next(lanes), next(lanes)
        print(reply.result().stop_reason, [(a, b) for a, b in zip(before, state()) if a != b])
    """
    assert host(program) == "cancelled []"


def test_a_tool_that_never_returns_leaves_only_its_daemon_thread(host, model):
    model.script = in_turn(calls(("stuck", {})))
    program = """
        import threading, anvil, pykka
        started = threading.Event()

        @anvil.tool(read_only=True)
        def stuck() -> str:
            started.set()
            threading.Event().wait()

        with anvil.Runtime(tools=[stuck], no_bifrost=True) as runtime:
            runtime.new_session().prompt("go")
            started.wait()
        print([thread.daemon for thread in threading.enumerate()], pykka.ActorRegistry.get_all())
    """
    assert host(program) == "[False, True] []"


def test_closing_one_runtime_leaves_another_at_work(host):
    program = """
        import anvil
        with anvil.Runtime(no_bifrost=True) as one, anvil.Runtime(no_bifrost=True) as two:
            sessions = one.new_session(), two.new_session()
            sessions[0].run("go")
            one.close()
            print(sessions[1].run("go").text)
    """
    assert host(program) == "done"


def test_an_idle_session_is_one_thread_and_nothing_is_stored_unasked(host, model, home):
    model.script = in_turn(calls(read("x"), task(0)))
    program = """
        import threading, time, anvil

        def actors():
            return [t.name for t in threading.enumerate()[1:] if t.name != "anvil-event-loop"]

        with anvil.Runtime(no_bifrost=True) as runtime:
            runtime.new_session().run("go")
            deadline = time.monotonic() + 20
            while len(actors()) > 1 and time.monotonic() < deadline:
                time.sleep(0.01)
            print(actors())
    """
    assert host(program) == "['anvil-RootSession']"
    assert not (home / "anvil").exists()


def test_a_host_that_forgets_to_close_leaves_no_command_running(host, model):
    model.script = in_turn(calls(shell("sleep 100 & echo $!")))
    program = """
        import anvil
        anvil.Runtime(no_bifrost=True).new_session(permission_mode="bypassPermissions").run("go")
    """
    host(program)
    assert not is_running(int(model.requests[-1].results[0].split()[0]))
