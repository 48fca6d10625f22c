"""Where the tools may go."""

import os

import pytest


def calls_on(folder):
    file = f"{folder}/secret.txt"
    return [
        ("read_file", {"file_path": file}),
        ("list_directory", {"path": folder}),
        ("glob", {"pattern": "*", "path": folder}),
        ("grep_search", {"pattern": "SECRET", "path": folder}),
        ("git_inspect", {"operation": "log", "path": file}),
        ("write_file", {"file_path": f"{folder}/new.txt", "content": ""}),
        ("edit", {"file_path": file, "old_string": "SECRET", "new_string": ""}),
        ("run_shell_command", {"command": "true", "directory": folder}),
    ]


@pytest.mark.parametrize(
    "folder", ["../outside", "link", "link/../outside", "absent/../link", "~", "../work2"]
)
def test_every_tool_refuses_a_path_that_leads_outside(bench, folder):
    bench.put("../outside/secret.txt", "SECRET")
    (bench.folder / "link").symlink_to(bench.outside)
    for tool, arguments in calls_on(folder):
        assert "outside the workspace" in bench.error(tool, **arguments)


def test_a_dangling_link_cannot_make_a_file_outside(bench):
    (bench.folder / "link").symlink_to(bench.outside / "new")
    assert "outside" in bench.error("write_file", file_path="link", content="")


@pytest.mark.parametrize(
    "path", ["loop", "loop/../link/secret.txt", "a\0b", "\ud800", "x" * 300, "x/" * 3000]
)
def test_an_impossible_path_is_a_plain_error(bench, path):
    bench.put("../outside/secret.txt", "SECRET")
    (bench.folder / "loop").symlink_to("loop")
    (bench.folder / "link").symlink_to(bench.outside)
    assert bench.error("read_file", file_path=path)
    assert bench.error("write_file", file_path=path, content="")


def test_an_additional_directory_is_as_open_as_the_workspace(bench):
    bench.open(additional=[bench.outside])
    bench.call("write_file", file_path="../outside/a.txt", content="needle")
    assert (
        bench.call("grep_search", pattern="needle", path="../outside") == f"{bench.outside}/a.txt:1:needle\n"
    )
    assert bench.call("glob", pattern=f"{bench.outside}/*.txt") == f"{bench.outside}/a.txt\n"


def test_a_readable_folder_is_never_writable(bench):
    path = str(bench.put("../outside/a.txt", "needle"))
    bench.workspace.allow_reading(bench.outside)
    assert bench.call("read_file", file_path=path) == "needle"
    assert "needle" in bench.call("grep_search", pattern="need", path=str(bench.outside))
    assert "only be read" in bench.error("write_file", file_path=path, content="")


def test_private_files_are_refused_before_they_exist_in_any_letter_case(bench):
    bench.open(private=[bench.folder / "state"])
    for tool, arguments in [*calls_on("state"), *calls_on("STATE")]:
        assert "Anvil's own" in bench.error(tool, **arguments)


def test_private_files_appear_in_no_listing_search_or_diff(bench):
    bench.put("state/secret.txt", "SECRET")
    bench.put("open.txt", "SEC")
    bench.commit()
    bench.put("state/secret.txt", "SECRET 2")
    bench.put("state/secret2.txt")
    bench.put("open.txt", "SEC 2")
    bench.open(private=[bench.folder / "state"])
    for text in [
        bench.call("list_directory", path="."),
        bench.call("glob", pattern="**"),
        bench.call("grep_search", pattern="SEC"),
        *(bench.call("git_inspect", operation=operation) for operation in ("status", "diff", "show")),
    ]:
        assert "open.txt" in text
        assert "state" not in text
    assert "Anvil's own" in bench.error("git_inspect", operation="show", revision="HEAD:state/secret.txt")


def test_a_workspace_inside_a_private_folder_reaches_only_itself(bench):
    bench.put("lane/a.txt")
    bench.put("config.yaml")
    bench.open("lane", private=[bench.folder], additional=[bench.folder])
    assert bench.call("glob", pattern="*") == "a.txt\n"
    assert "Anvil's own" in bench.error("read_file", file_path="../config.yaml")
    bench.open(private=[bench.folder])
    assert "Anvil's own" in bench.error("read_file", file_path="config.yaml")


@pytest.mark.parametrize(
    ("path", "protected"),
    [
        (".git/new", True),
        ("deep/er/.Claude/settings.json", True),
        ("deep/.git", True),
        ("into-git/new", True),
        (".claude/settings.json", True),
        ("dotfiles/settings.json", True),
        ("prompts/reviewer.md", True),
        ("../outside/.agents/a.md", True),
        ("../outside/a.md", False),
        (".github/ci.yml", False),
        (".gitignore", False),
    ],
)
def test_edits_that_could_steer_git_or_an_agent_are_marked(bench, path, protected):
    bench.git("init")
    (bench.folder / "dotfiles").mkdir()
    (bench.folder / ".agents").mkdir()
    for link, target in ("into-git", ".git"), (".claude", "dotfiles"), (".agents/agents", "../prompts"):
        (bench.folder / link).symlink_to(target)
    bench.open(additional=[bench.outside])
    assert bench.prepare("write_file", file_path=path, content="").intent.protected == protected


def test_a_protected_name_counts_only_below_the_root(bench):
    bench.put(".claude/trees/one/a.txt")
    bench.open(".claude/trees/one")
    assert not bench.prepare("write_file", file_path="a.txt", content="").intent.protected
    bench.git("init")
    bench.open(".claude/trees/one")
    assert bench.prepare("write_file", file_path="a.txt", content="").intent.protected


@pytest.mark.parametrize("name", [b"caf\xe9", b"two\nlines", b"-rf", b":(top)*", "é ü".encode(), rb"a\xe9"])
def test_an_odd_name_can_be_used_as_it_is_listed(bench, name):
    try:
        bench.put(os.fsdecode(name), "needle")
    except OSError:
        pytest.skip("this file system refuses the name")
    listed = bench.call("list_directory", path=".").removesuffix("\n")
    assert bench.call("read_file", file_path=listed) == "needle"
    assert bench.call("glob", pattern="*") == f"{listed}\n"
    assert bench.call("grep_search", pattern="needle", path=listed) == f"{listed}:1:needle\n"
