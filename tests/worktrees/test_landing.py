"""A change lands whole or not at all, and one that does not land is kept."""

import os
import shutil

import pytest

from anvil.file_names import escape


def test_changes_to_different_parts_of_a_file_both_land_with_every_other_byte_kept(repo):
    old = b"\xef\xbb\xbffirst\r\n" + b"caf\xe9\r\n" * 5 + b"last"
    repo.put("odd.txt", old).chmod(0o750)
    lanes = repo.lane().edit("odd.txt", "first", "1st"), repo.lane().edit("odd.txt", "last", "end")
    assert [lane.land().failed for lane in lanes] == [False, False]
    assert repo.read("odd.txt") == old.replace(b"first", b"1st").replace(b"last", b"end")
    assert (repo.folder / "odd.txt").stat().st_mode & 0o777 == 0o750


def test_the_result_has_the_answer_the_files_and_the_diffs_and_no_patch_remains(repo):
    lane = repo.lane().write("new/c.txt", "sea").write("sub/b.txt", "draft").write("sub/b.txt", "be")
    outcome = lane.land(f"See {lane.cwd}/new/c.txt.")
    assert outcome.text == f"See {repo.folder}/new/c.txt.\n\n[Applied its changes to new/c.txt, sub/b.txt.]"
    assert [(diff.path, diff.old, diff.new) for diff in outcome.diffs] == [
        (str(repo.folder / "new/c.txt"), None, "sea"),
        (str(repo.folder / "sub/b.txt"), "bee\n", "be"),
    ]
    assert not any(repo.places.patches("session").iterdir())


@pytest.mark.parametrize("name", ["~/x", "-dash", "new\nline", os.fsdecode(b"bad\xff")])
def test_a_file_with_an_odd_name_lands(repo, name):
    repo.put(name, "old")
    outcome = repo.lane().write(f"./{escape(name)}", "new").land()
    assert escape(name) in outcome.text
    assert repo.read(name) == b"new"


def test_identical_changes_are_no_conflict(repo):
    first, second = (repo.lane().edit("a.txt", "line 3", "three").write("new.txt", "same") for _ in range(2))
    assert not first.land().failed
    assert second.land().text == "Done.\n\n[The workspace already had its changes.]"


def test_a_change_that_was_undone_is_no_change(repo):
    outcome = repo.lane().edit("sub/b.txt", "bee", "x").edit("sub/b.txt", "x", "bee").finish()
    assert outcome.text == "Done.\n\n[It changed no files.]"


def moved_and_linked(repo):
    shutil.move(repo.folder / "sub", repo.folder / "moved")
    (repo.folder / "sub").symlink_to("moved")


@pytest.mark.parametrize(
    ("name", "interfere"),
    [
        ("sub/b.txt", lambda repo: repo.put("sub/b.txt", "theirs\n")),
        ("sub/b.txt", lambda repo: repo.put("sub/b.txt", "\0binary")),
        ("sub/b.txt", lambda repo: (repo.folder / "sub/b.txt").unlink()),
        ("sub/b.txt", moved_and_linked),
        ("user.log", lambda repo: repo.put("user.log", "ignored, and precious")),
        ("new", lambda repo: repo.put("new/file")),
        ("new/file", lambda repo: repo.put("new")),
        ("build/x", lambda repo: (repo.folder / "build").symlink_to(repo.outside)),
        ("build/x", lambda repo: (repo.folder / "build").symlink_to(repo.places.data)),
    ],
)
def test_a_conflict_names_the_file_and_applies_nothing(repo, name, interfere):
    lane = repo.lane().write("a.txt", "harmless").write(name, "mine\n")
    interfere(repo)
    before = repo.contents(repo.folder.parent)
    outcome = lane.land("My answer.")
    assert outcome.failed
    assert f"\n- {name}: " in outcome.text
    assert "- a.txt" not in outcome.text
    assert outcome.text.endswith("My answer.")
    assert repo.patch_in(outcome.text).exists()
    assert repo.contents(repo.folder.parent) == before


def test_a_failed_lane_applies_nothing_and_its_patch_gives_back_every_byte(repo, home):
    with open(home / ".gitconfig", "a") as config:
        config.write("[core]\nautocrlf = input\n[diff]\ncontext = 0\n")
    repo.put("sub/run.sh", "one\r\ntwo\r\nthree\r\n").chmod(0o755)
    repo.open("sub")
    wanted = {"run.sh": "one\r\n2\r\nthree\r\n", "b.txt": "\0", 'a "b"/é\t.log': "no end", "empty": ""}
    before, lane = repo.contents(), repo.lane()
    for name, content in {**wanted, ".gitattributes": "* text\n"}.items():
        lane.write(name, content)
    repo.source.cancel()
    outcome = lane.finish("Error: It was cancelled.", failed=True)
    assert outcome.failed
    assert repo.contents() == before
    patch = repo.patch_in(outcome.text)
    assert (patch.parent, patch.stat().st_mode & 0o777) == (repo.places.patches("session"), 0o600)
    repo.git("-c", "core.autocrlf=false", "apply", str(patch), cwd="sub")
    assert {name: repo.read(f"sub/{name}").decode() for name in wanted} == wanted


def test_a_long_answer_cannot_push_the_conflict_or_the_patch_out_of_the_result(repo):
    lane = repo.lane().write("a.txt", "mine")
    repo.put("a.txt", "theirs")
    text = lane.land("words " * 50_000).text
    assert "- a.txt: " in text
    assert repo.patch_in(text).exists()


def test_a_file_that_changes_during_approval_stops_the_whole_edit(repo):
    lane = repo.lane().write("new/c.txt", "sea").write("sub/b.txt", "mine")
    outcome = lane.land(meanwhile=lambda: repo.put("sub/b.txt", "theirs"))
    assert "sub/b.txt changed while" in outcome.text
    assert repo.read("sub/b.txt") == b"theirs"
    assert not (repo.folder / "new").exists()


def test_a_cancel_during_approval_applies_nothing(repo):
    before = repo.contents()
    outcome = repo.lane().write("a.txt", "mine").land(meanwhile=repo.source.cancel)
    assert repo.patch_in(outcome.text).exists()
    assert repo.contents() == before


@pytest.mark.parametrize(("owner", "step"), [(os, "fsync"), (os, "replace")])
def test_a_failure_midway_is_rolled_back(repo, monkeypatch, owner, step):
    before, real, calls = repo.contents(), getattr(owner, step), []

    def third_fails(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise OSError(28, "No space left on device")
        return real(*arguments)

    lane = repo.lane().write("a.txt", "1").write("new/deep/c.txt", "2").write("sub/b.txt", "3")
    outcome = lane.land(meanwhile=lambda: monkeypatch.setattr(owner, step, third_fails))
    assert "No space left" in outcome.text
    assert repo.contents() == before


def test_a_change_still_lands_where_no_patch_can_be_kept(repo):
    lane = repo.lane().write("a.txt", "mine")
    repo.places.patches("session").parent.write_text("in the way")
    assert not lane.land().failed


@pytest.mark.parametrize(
    ("name", "protected"),
    [("a.txt", False), ("sub/.Claude/x.md", True), ("sub/b.txt", True), (".claude/deep/er/link", True)],
)
def test_a_protected_path_makes_the_whole_edit_protected(repo, name, protected):
    repo.put(".git/info/exclude", ".agents\n")
    (repo.folder / ".agents").symlink_to("sub")  # Ignored, so only the real workspace shows it.
    (repo.put(".claude/deep/er/file").parent / "link").symlink_to("../../../a.txt")
    landing = repo.lane().write("plain.txt", "x").write(name, "x").landing()
    assert landing.label.title.startswith("helper: ")
    assert "plain.txt" in landing.label.title
    assert landing.intent.protected is protected


@pytest.mark.parametrize("conflicts", [True, False])
def test_with_no_temporary_folder_a_change_is_still_merged_or_kept(repo, monkeypatch, conflicts):
    lane = repo.lane().edit("a.txt", "line 1\n", "lane\n")
    repo.call(
        "edit", file_path="a.txt", old_string="line 1\n" if conflicts else "line 18\n", new_string="user\n"
    )
    monkeypatch.setenv("TMPDIR", str(repo.folder / "a.txt"))
    outcome = lane.land()
    assert b"lane" in (repo.patch_in(outcome.text).read_bytes() if conflicts else repo.read("a.txt"))
    assert len(list(repo.places.data.glob("patches/*/*"))) == conflicts
