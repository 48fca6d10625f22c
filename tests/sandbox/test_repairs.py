"""Changes that clash are merged, or go back to their lanes, with the sandbox and without it."""

from pathlib import Path

import pytest

import anvil
from anvil.lanes.checks import FAILS_WITHOUT, Checks
from anvil.testing import Call
from tests.sandbox.conftest import read, shell, task, write

either_queue = pytest.mark.parametrize("sandbox", [True, False], ids=["confined", "in place"])
NOT_BOTH = "! grep -q yes one || ! grep -q yes two"


def edit(path, old, new):
    return Call("edit", file_path=path, old_string=old, new_string=new)


def resume(number, prompt="more"):
    return task(prompt, resume=number)


def told(project, name):
    """The requests of one lane."""
    return [request for request in project.model.requests if request.agent and request.prompt == name]


def statuses(project):
    return [lane.change and lane.change.status for lane in project.result.lanes]


@either_queue
def test_insertions_at_one_place_and_neighbouring_edits_all_land_under_a_check(project, sandbox):
    lanes = {name: [edit("a.txt", "line 1\n", f"line 1\n{name}\nend\n")] for name in ("one", "two")}
    lanes |= {"five": [edit("a.txt", "line 5", "five")], "six": [edit("a.txt", "line 6", "six")]}
    results = project.play(list(map(task, lanes)), lanes=lanes, check="true", sandbox=sandbox)
    assert "line 1\none\nend\ntwo\nend\nline 2\n" in project.text("a.txt")
    assert "line 4\nfive\nsix\nline 7\n" in project.text("a.txt")
    assert ["merged as you want" in text for text in results] == [False, True, False, True]
    assert statuses(project) == ["landed"] * 4


@either_queue
def test_six_lanes_that_clash_on_one_line_need_five_repairs(project, sandbox):
    def lane(number):
        mended = f"count = {number}\n"
        return [edit("n", "0", f"{number}0"), "Done.", read("n"), write("n", mended)]

    project.put("n", "count = 0\n")
    lanes = {str(number): lane(number) for number in range(1, 7)}
    lanes["1"] = lanes["1"][:1]
    project.play(list(map(task, lanes)), lanes=lanes, sandbox=sandbox, store=True)
    returned = [event for event in project.session.history() if isinstance(event, anvil.ChangeSentBack)]
    assert (project.text("n"), statuses(project)) == ("count = 6\n", ["landed"] * 6)
    assert [len(told(project, name)) for name in lanes] == [2, 5, 5, 5, 5, 5]
    assert len(returned) == 5
    assert "count = 2\n" in told(project, "3")[3].results[0]


@either_queue
def test_a_marker_never_lands(project, sandbox):
    lanes = {
        "one": [edit("a.txt", "line 1", "one")],
        "two": [edit("a.txt", "line 1", "two"), "Done.", write("other", "")],
    }
    project.play(list(map(task, lanes)), lanes=lanes, sandbox=sandbox)
    assert statuses(project) == ["landed", "kept"]
    assert "<<<" not in project.text("a.txt")
    assert not project.has("other")


@either_queue
@pytest.mark.parametrize("repairs", [0, 3])
def test_a_change_that_fails_as_merged_is_mended_or_leaves_no_trace(project, sandbox, repairs):
    project.put("one", "no")
    project.put("two", "no")
    lanes = {
        "one": [edit("one", "no", "yes")],
        "two": [edit("two", "no", "yes"), "Done.", read("two"), write("two", "maybe")],
    }
    project.play(list(map(task, lanes)), lanes=lanes, check=NOT_BOTH, sandbox=sandbox, repairs=repairs)
    assert (project.text("one"), project.text("two")) == ("yes", "maybe" if repairs else "no")
    assert (statuses(project)[1], project.result.check.status) == ("landed" if repairs else "kept", "passed")


def test_a_kept_change_can_be_read_and_taken_up_again(project):
    lanes = {
        "one": [edit("a.txt", "line 1", "one")],
        "two": [edit("a.txt", "line 1", "two")],
        "more": [shell("sed -i '/^[<=>]/d' a.txt")],
    }

    def read_the_patch():
        (patch,) = project.patches(project.model.requests[-1].results[1])
        return [read(patch), shell(f"cat {patch}", read_only=True), resume(9)]

    results = project.play([task("one"), task("two")], read_the_patch, resume(2), lanes=lanes, repairs=0)
    assert "line 0\none\ntwo\nline 2\n" in project.text("a.txt")
    assert statuses(project) == ["landed", "kept", None, "landed"]
    assert sorted("+two" in text for text in results[2:5]) == [False, True, True]
    assert any(text.startswith("Error:") and " 9" in text for text in results[2:5])


def test_a_lane_is_resumed_after_a_restart(project):
    project.play(task("one"), lanes={"one": [write("one", "1"), "Remember me."]}, store=True)
    session = project.session.id
    project.runtime.close()
    project.open(lambda request: "Done." if request.turn or request.agent else resume(1), store=True)
    project.session = project.runtime.load_session(session)
    project.run("Again.")
    (request,) = (request for request in project.model.requests if request.agent)
    assert (request.prompt[:4], project.result.lanes[0].error) == ("more", None)
    shown = project.runtime.read_session(session, lanes=True).events
    assert len({event.lane for event in shown if isinstance(event, anvil.LaneStarted)}) == 1


def test_a_pass_at_a_retry_is_flaky(project):
    project.play(check="test -e tried.log || ! touch tried.log", check_retries=1)
    assert (project.result.check.status, project.result.check.flaky) == ("passed", True)


def test_max_checks_keeps_checks_apart(project, monkeypatch):
    run_one, running, most = Checks._run_one, [], []

    def counted(*arguments):
        running.append(None)
        most.append(len(running))
        try:
            return run_one(*arguments)
        finally:
            running.pop()

    monkeypatch.setattr(Checks, "_run_one", counted)
    lanes = {name: [write(name, "")] for name in "abcd"}
    project.play(list(map(task, lanes)), lanes=lanes, check="true", max_checks=1)
    assert most == [1] * 8  # One for each lane, one for each landing, and none at the end.


def test_a_lane_hears_that_the_check_fails_without_its_change_too(project):
    project.play(task("one"), lanes={"one": [write("one", "")]}, check="false")
    assert FAILS_WITHOUT in project.result.lanes[0].error


@either_queue
@pytest.mark.parametrize("paths", [("d", "d/x"), ("d/x", "d")], ids=["file first", "folder first"])
def test_a_file_against_a_folder_reaches_its_lane(project, sandbox, paths):
    lanes = {"one": [write(paths[0], "1")], "two": [write(paths[1], "2"), "Done.", write("other", "2")]}
    results = project.play(list(map(task, lanes)), lanes=lanes, sandbox=sandbox, check="true")
    assert (project.text(paths[0]), project.text("other")) == ("1", "2")
    assert f"left out its earlier change to {paths[1]}" in results[1]


def test_a_lane_that_moved_a_file_sees_the_edit_that_it_met(project):
    lanes = {
        "one": [edit("a.txt", "line 1", "one")],
        "two": [shell("mv a.txt b.txt"), "Done.", shell("mv a.txt b.txt")],
    }
    results = project.play(list(map(task, lanes)), lanes=lanes)
    assert "+one" in told(project, "two")[2].steering[0]
    assert "It deleted or moved a.txt after another change" in results[1]


def test_a_failed_repair_keeps_the_whole_change_without_markers(project):
    project.put("b.bin", "\0a")
    lanes = {
        "one": [[edit("a.txt", "line 1", "one"), shell("printf '\\0one' > b.bin")]],
        "two": [
            [edit("a.txt", "line 1", "two"), shell("printf '\\0two' > b.bin")],
            "Done.",
            write("new", "n"),
            RuntimeError(),
        ],
    }
    project.play(list(map(task, lanes)), lanes=lanes)
    change = project.result.lanes[1].change
    assert sorted(change.files) == ["a.txt", "b.bin", "new"]
    assert "<<<" not in Path(change.patch).read_text()


def test_a_check_in_place_that_formats_and_fails_leaves_nothing(project):
    (project.root / "empty").mkdir()
    before = project.contents()
    lanes = {"one": [[edit("a.txt", "line 1", "BAD  "), write("empty/new.txt", "BAD  \n")]]}
    project.play(
        task("one"), lanes=lanes, sandbox=False, check="sed -i 's/ *$//' a.txt empty/*; ! grep -q BAD a.txt"
    )
    assert project.contents() == before


@pytest.mark.parametrize(
    ("old", "first", "second", "merged"),
    [("a", "a\nb", "a\nc", "a\nb\nc"), ("a\nb\n", "a\r\nb\r\n", "a\nb\nc\n", "a\r\nb\r\nc\r\n")],
    ids=["no final newline", "a conversion to CRLF"],
)
def test_line_ends_do_not_get_in_the_way_of_a_merge(project, old, first, second, merged):
    project.put("f", old)
    lanes = {name: [shell(f"printf '{text}' > f")] for name, text in {"one": first, "two": second}.items()}
    project.play(list(map(task, lanes)), lanes=lanes, check="true", repairs=0)
    assert (project.root / "f").read_bytes() == merged.encode()


def test_a_check_that_a_program_asks_for_always_runs(project):
    project.put("good.log")
    project.play(task("one"), lanes={"one": [write("one", "")]}, check="ls good.log")
    (project.root / "good.log").unlink()
    assert project.session.check().status == "failed"
