"""Undo asks about what it cannot attribute, never removes a last copy, and can itself be taken back."""

import random
import tracemalloc

import pytest

import anvil
from anvil.testing import Call
from tests.undo.conftest import sh, tree, write


def undo(desk, answer):
    asked = []
    desk.session.run("/undo", on_permission=lambda request: asked.append(request) or answer)
    return asked


def test_edits_are_undone_at_once_and_a_commands_changes_after_one_question(desk):
    before = tree(desk.repo)
    desk.do(write("a", "agent"))
    assert (undo(desk, "reject"), tree(desk.repo)) == ([], before)
    desk.do(write("a", "agent"), sh("echo x > b"), sh("touch new"))
    after = tree(desk.repo)
    assert desk.refusal(all=False).files == (str(desk.repo / "b"), str(desk.repo / "new"))
    (question,) = undo(desk, "reject")
    assert question.call.title.endswith(": b, new")
    assert tree(desk.repo) == after
    assert (len(undo(desk, "allow")), tree(desk.repo)) == (1, before)


def test_redo_brings_back_files_and_conversation_until_the_next_prompt(desk):
    desk.do(write("a", "first"), prompt="ONE")
    desk.do(sh("rm -r d; mkdir -m 700 e; chmod 600 a"), prompt="TWO")
    after = tree(desk.repo)
    desk.session.undo(all=True)
    desk.session.undo()
    desk.open()
    assert desk.session.redo().files == (str(desk.repo / "a"),)
    desk.session.redo()
    assert tree(desk.repo) == after
    assert "TWO" in desk.session.run("/undo all").text
    desk.do()
    with pytest.raises(anvil.UndoError, match="No undo has been made"):
        desk.session.redo()


@pytest.mark.parametrize(
    ("commands", "stays", "vanished"),
    [
        (["tar czf data.tgz data && rm -r data"], "data.tgz", "data"),
        (["mv data/raw/x.csv x.csv"], "x.csv", "data/raw/x.csv"),
        (["cp data/raw/x.csv one", "rm -r data/raw", "mv one two"], "two", "data/raw"),
    ],
)
def test_the_last_copy_of_an_ignored_file_stays_and_both_are_named(desk, commands, stays, vanished):
    desk.user("echo data/ > .gitignore; mkdir -p data/raw; echo 1 > data/raw/x.csv")
    desk.do(write("a", "agent"), *map(sh, commands))
    for command in "/diff", "/undo all":
        text = desk.session.run(command).text
        assert f"`{stays}`" in text
        assert f"`{vanished}`" in text
    assert ((desk.repo / stays).exists(), desk.user("cat a")) == (True, "one\n")


def test_a_moved_repository_keeps_its_files(desk):
    desk.user("git init -q sub; echo x > sub/f")
    desk.do(write("a", "agent"), sh("mv sub lib"))
    desk.session.undo(all=True)
    assert desk.user("cat a; ls -A lib; ls") == "one\n.git\nf\na\nb\nd\nlib\n"


@pytest.mark.parametrize("odd", ["rm -r made; ln -s made made", "mkdir many; cd many; seq 40 | xargs touch"])
def test_an_odd_path_or_a_flood_of_files_leaves_the_rest_its_undo(desk, monkeypatch, odd):
    monkeypatch.setattr("anvil.undo.baseline.MAX_FILES", 30)
    desk.do(write("a", "agent"), write("made/x", "1"), sh(f"echo agent > b; {odd}"), sh("true"))
    desk.session.undo(all=True)
    assert desk.user("cat a b") == "one\ntwo\n"


def test_memory_does_not_grow_with_the_files(desk):
    desk.do(sh("true"))
    tracemalloc.start()
    try:
        desk.do(sh("truncate -s 40M big"))
        desk.session.undo(all=True)
        desk.session.redo()
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert (desk.repo / "big").stat().st_size == 40 << 20


@pytest.mark.parametrize("seed", range(8))
def test_no_byte_that_the_user_saved_is_lost_unless_they_agreed(desk, seed):
    """A save "during" a command is made by that command, since Anvil cannot tell the two apart."""
    chance, saved = random.Random(seed), {}
    desk.open()

    def agree(request):
        if chance.random() < 0.5:
            return "reject"
        for path in request.call.locations:
            saved.pop(path.rpartition("/")[2], None)
        return "allow"

    for number in range(25):
        name, mine = chance.choice("abxy"), f"mine {number}\n"
        match chance.choice(["save", "save during", "edit", "command", "undo", "undo", "redo"]):
            case "save":
                (desk.repo / name).write_text(mine)
                saved[name] = mine
            case "save during":
                desk.do(sh(f"printf '{mine}' > {name}"))
                saved[name] = mine
            case "edit":
                desk.do(Call("read_file", file_path=name), write(name, f"agent {number}\n"))
                saved.pop(name, None)
            case "command":
                desk.do(sh(chance.choice([f"rm -f {name}", f"echo {number} > {name}"])))
                saved.pop(name, None)
            case "undo":
                desk.session.run("/undo", on_permission=agree)
            case "redo":
                desk.session.run("/redo")
        assert {name: (desk.repo / name).read_text() for name in saved} == saved
