"""No write that reports success is lost, and no kill leaves a draft."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import CancelledError, ToolError
from anvil.locks import locked
from anvil.workspace import atomic_write
from anvil.workspace.atomic_write import Content, Rewrite, content_at, rewrite_all

EDITOR = """
import sys, anvil
from anvil.testing import Call, ScriptedModel

folder, path, process = sys.argv[1:]
def script(request):
    marks = [f"{process}{request.prompt}{number}" for number in range(60)]
    if not request.turn:
        return [Call("edit", file_path=path, old_string=f"{m}=old", new_string=f"{m}=new") for m in marks]
    return " ".join(f"{m}=new" for m, result in zip(marks, request.results) if result.startswith("Edited"))

with anvil.Runtime(model=ScriptedModel(script), permission_mode="acceptEdits", no_bifrost=True) as runtime:
    sessions = [runtime.new_session(folder) for _ in "ab"]
    print(flush=True)
    input()
    for reply in [session.prompt(name) for session, name in zip(sessions, "ab")]:
        print(reply.result().text)
"""


def test_every_edit_that_reported_success_is_in_the_file_across_sessions_and_processes(bench):
    path = bench.put("sub/f", "".join(f"{p}{s}{n}=old\n" for p in "XY" for s in "ab" for n in range(60)))
    editors = [
        subprocess.Popen(
            [sys.executable, "-c", EDITOR, folder, name, process],
            env={**os.environ, "ANVIL_HOME": str(bench.outside / process)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for folder, name, process in [(bench.folder, "sub/f", "X"), (path.parent, "f", "Y")]
    ]
    for editor in editors:
        editor.stdout.readline()
    for editor in editors:
        os.write(editor.stdin.fileno(), b"\n")
    reported = {mark for editor in editors for mark in editor.communicate()[0].decode().split()}
    assert reported
    assert reported == {line for line in path.read_text().split() if line.endswith("new")}


def test_a_change_to_several_folders_and_a_change_to_one_file_lose_nothing_of_each_other(bench):
    files, done = [bench.put("a/count", ""), bench.put("b/deep/count", "")], []

    def append(paths):
        for _ in range(60):
            olds = [path.read_bytes() for path in paths]
            rewrites = [
                Rewrite(path, "", Content(old), Content(old + b"."))
                for path, old in zip(paths, olds, strict=True)
            ]
            try:
                rewrite_all(rewrites, lambda: None, CancelToken())
            except ToolError:
                continue
            done.extend(paths)

    writers = [threading.Thread(target=append, args=[paths]) for paths in (files, files[:1], files[1:])]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [len(file.read_bytes()) for file in files] == [done.count(file) for file in files]


def in_a_thread(work):
    errors = []

    def run():
        try:
            work()
        except (ToolError, CancelledError) as error:
            errors.append(str(error))

    (thread := threading.Thread(target=run)).start()
    thread.join()
    return "".join(errors)


@pytest.mark.parametrize(
    ("path", "waits"), [("held/a", True), ("held/new/a", True), ("a", True), ("other/a", False)]
)
def test_a_lock_keeps_out_writers_in_above_and_below_its_folder(bench, monkeypatch, path, waits):
    monkeypatch.setattr("anvil.locks.PATIENCE_SECS", 0)
    bench.put("held/x"), bench.put("other/x")
    with locked(bench.folder / "held", CancelToken()):
        error = in_a_thread(lambda: bench.call("write_file", file_path=path, content=""))
        bench.call("write_file", file_path="held/own", content="")
    assert ("has held a lock" in error, (bench.folder / path).exists()) == (waits, not waits)


def test_a_cancel_ends_the_wait_for_a_lock(bench):
    with locked(bench.folder, CancelToken()):
        bench.source.cancel()
        assert in_a_thread(locked(bench.folder, bench.source.token).__enter__) == "Cancelled."


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_kill_in_the_middle_of_many_writes_leaves_no_draft(bench, step):
    program = f"""
import os, pathlib
from anvil.core.cancel_token import CancelToken
from anvil.workspace.atomic_write import Content, Rewrite, rewrite_all
real, calls = os.{step}, []
os.{step} = lambda *a: os.kill(os.getpid(), 9) if len(calls) == 9 else calls.append(real(*a))
rewrites = [Rewrite(pathlib.Path(str(n)).absolute(), "", None, Content(b"x")) for n in range(20)]
rewrite_all(rewrites, lambda: None, CancelToken(), pathlib.Path("../outside"))
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=bench.folder).returncode == -signal.SIGKILL
    assert all(name.isdigit() for name in os.listdir(bench.folder))


@pytest.mark.parametrize("nameless", [True, False])
@pytest.mark.parametrize("fails", [True, False])
def test_deletions_modes_and_symlinks_are_all_or_none(bench, monkeypatch, nameless, fails):
    monkeypatch.setattr(atomic_write, "_HAS_NAMELESS_FILES", nameless)
    for name in ("gone", "tool", "folder/a", "z/kept"):
        bench.put(name)
    wanted = {"gone": None, "gone/a": Content(b"1", 0o600), "tool": Content(b"text\n", 0o755)}
    wanted |= {"folder/a": None, "folder": Content(b"tool", is_link=True)}
    wanted |= {"z": Content(b"A folder that holds files is in the way.")} if fails else {}
    before = {name: content_at(bench.folder / name) for name in wanted}
    rewrites = [Rewrite(bench.folder / name, name, before[name], new) for name, new in wanted.items()]
    assert bool(in_a_thread(lambda: rewrite_all(rewrites, lambda: None, CancelToken()))) == fails
    assert {name: content_at(bench.folder / name) for name in wanted} == (before if fails else wanted)
    assert not list(bench.folder.rglob(".anvil*"))


@pytest.mark.parametrize("asked_first", [True, False])
def test_a_workspace_that_was_moved_is_not_made_again(bench, asked_first):
    action = bench.prepare("write_file", file_path="sub/a", content="")
    bench.folder.rename(bench.outside / "moved")
    with pytest.raises(ToolError, match="moved or deleted"):
        action.run() if asked_first else bench.call("write_file", file_path="a", content="")
    assert not bench.folder.exists()
