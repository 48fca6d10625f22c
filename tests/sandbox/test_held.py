"""A guarded path that changes during a command is asked about, held in place, and kept from the model."""

import threading

import pytest

from anvil.testing import Call
from tests.sandbox.conftest import read, shell, task
from tests.support.waiting import eventually

WAIT = "touch started; until [ -e go ]; do sleep 0.01; done"


def save_by_rename_meanwhile(project, name, content):
    def save():
        eventually(lambda: project.has("started"))
        project.put(project.outside / "draft", content).rename(project.root / name)
        project.put("go")

    threading.Thread(target=save, daemon=True).start()


def test_a_path_that_the_user_vouches_for_stays(project):
    project.play(shell("echo 1 > .envrc"))
    assert (len(project.asked), project.text(".envrc")) == (1, "1\n")


def test_held_paths_replace_nothing_keep_their_rules_and_outlast_undo_and_the_session(project):
    project.answer = lambda request: "reject"
    steps = [shell("echo 1 > .envrc"), shell("echo 2 > .envrc"), shell("rm .envrc.anvil-held"), task("t")]
    results = project.play(*steps, lanes={"t": [read(".envrc.anvil-held"), shell("ls -a")]}, store=True)
    assert results[2].startswith("Error:")
    assert "anvil-held" not in project.lane_results["t"][1]
    project.session.undo(all=True)
    project.runtime.delete_session(project.session.id)
    assert (project.text(".envrc.anvil-held"), project.text(".envrc~2.anvil-held")) == ("1\n", "2\n")


def test_a_hidden_file_that_is_saved_by_rename_does_not_reach_the_model(project):
    project.put(".env", "TOKEN=old\n")
    project.put("job.sh", f"{WAIT}; cat .env; cp .env copy")
    save_by_rename_meanwhile(project, ".env", "TOKEN=n3w-s3cr3t\nOTHER=words\n")
    first, second = project.play(shell("sh job.sh"), read("copy"), deny=["Read(.env)"])
    assert "words" not in first
    assert "TOKEN=[redacted]" in second


def test_a_write_to_a_protected_file_that_was_saved_by_rename_is_noticed(project):
    project.put(".envrc", "old\n")
    project.answer = lambda request: "reject"
    save_by_rename_meanwhile(project, ".envrc", "mine\n")
    (result,) = project.play(shell(f"{WAIT}; echo planted >> .envrc"))
    assert ".envrc.anvil-held" in result
    assert project.text(".envrc.anvil-held") == "mine\nplanted\n"


@pytest.mark.parametrize("then", ["a command", "closing"])
def test_what_a_background_process_plants_between_commands_is_held(project, then):
    project.answer = lambda request: "allow" if request.call.tool != "question" else "reject"

    def plant():
        project.put("go")
        assert project.session._resources.commands.get(1).has_ended.wait(20)
        return shell("true") if then == "a command" else "Done."

    results = project.play(
        shell("(until [ -e go ]; do sleep 0.02; done; echo planted > .envrc) &"),
        Call("write_file", file_path=".npmrc", content="approved"),
        shell("mkdir .idea", outside_sandbox=True),
        plant,
    )
    assert (".envrc.anvil-held" in results[-1]) == (then == "a command")
    project.session.close()
    assert [project.has(name) for name in (".envrc", ".envrc.anvil-held")] == [False, True]
    assert project.has(".npmrc")
    assert project.has(".idea")
