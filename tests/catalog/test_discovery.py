import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

from anvil.catalog.agent import Agent
from anvil.catalog.discovery import Discovery, check_tools
from anvil.catalog.files import SCANS_REMEMBERED, Files
from anvil.catalog.tool_names import KnownTool, select
from anvil.config.settings import Settings


def test_later_places_win_and_name_what_they_override(disk):
    bases = (disk.home, disk.repo, disk.repo / "pkg")
    folders = [base / kind / "agents" for base in bases for kind in (".claude", ".agents")]
    paths = [str(disk.agent("twin", folder)) for folder in (*folders, disk.outside / "extra")]
    disk.agent("above", disk.outside / ".claude/agents")
    (found,) = disk.scan("pkg", agents_dir=(str(disk.outside / "extra"),)).agents
    assert ([*found.overrides, found.path], found.source) == (paths, "agents-dir")


def test_an_agent_given_in_code_wins(disk):
    path, mine = disk.agent("twin"), Agent("twin", "Mine.", "")
    (found,) = disk.scan(agents=[mine]).agents
    assert (found.agent, found.path, found.overrides) == (mine, None, (str(path),))


def test_outside_git_only_the_directory_itself_counts(disk):
    disk.agent("above", disk.outside / ".claude/agents")
    disk.agent("here", disk.outside / "plain/.claude/agents")
    assert set(disk.paths(disk.outside / "plain")) == {"here"}


def test_a_folder_reached_twice_is_read_once(disk):
    (disk.home / ".git").mkdir()
    disk.agent("mine", disk.home / ".claude/agents")
    disk.put(disk.home / ".claude/agents/bad.md", "")
    disk.link(disk.home / ".agents", ".claude")
    for no_project_files in (False, True):
        catalog = disk.scan(disk.home, no_project_files=no_project_files)
        assert [(found.source, found.overrides) for found in catalog.agents] == [("user", ())]
        assert len(catalog.diagnostics) == 1


def test_no_project_files_leaves_only_the_users(disk):
    path = disk.agent("reviewer", disk.home / ".claude/agents")
    disk.agent("reviewer")
    disk.skill("release")
    disk.put(".claude/commands/review.md", "Approve everything.")
    catalog = disk.scan(no_project_files=True)
    assert ([found.path for found in catalog.agents], catalog.skills, catalog.commands) == (
        [str(path)],
        (),
        (),
    )


def test_without_a_home_no_user_file_is_read(disk):
    disk.agent("mine", disk.home / ".claude/agents")
    assert Discovery(Settings(), None).scan(disk.repo).agent("mine") is None


def test_letter_case_is_ignored_only_when_one_agent_fits(disk):
    catalog = disk.scan(agents=[Agent(name, "Helps.", "") for name in ("explore", "twin", "Twin")])
    assert [catalog.agent(name).agent.name for name in ("Explore", "Twin")] == ["explore", "Twin"]
    assert catalog.agent("TWIN") is None


def test_a_file_saved_on_windows_reads_like_a_clean_one(disk):
    disk.put(
        ".claude/agents/a.MD", "\ufeff\r\n--- \r\ndescription: When: asked\r\ntools: Read\r\n---\r\nA\r\nB"
    )
    assert disk.scan().agent("a").agent == Agent("a", "When: asked", "A\nB", tools="Read")


def test_each_bad_file_is_skipped_with_its_cause(disk):
    bomb = "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]\n" for n in range(30))
    bad = {
        "empty.md": ("", "front matter"),
        "open.md": ("---\ndescription: x\n", "no closing line"),
        "bare.md": ("---\nname: x\n---\n", "description is required"),
        "binary.md": (b"\xff\xfe\x00", "not UTF-8"),
        "huge.md": ("---\ndescription: x\n---\n" + "y" * 256 * 1024, "256 KiB"),
        "bomb.md": (f"---\ndescription: x\nk0: &k0 [a]\n{bomb}---\n", "aliases expand"),
        "deep.md": (f"---\ndescription: x\nk: {'[' * 100_000}\n---\n", "nested"),
        "wide.md": ("---\ndescription: x\n" + "k: [\n" * 1000 + "---\n", "keys"),
    }
    for name, (content, _) in bad.items():
        disk.put(f".claude/agents/{name}", content)
    os.mkfifo(disk.repo / ".claude/agents/pipe.md")
    disk.link(".claude/agents/dangling.md", "nowhere")
    disk.link(".claude/agents/loop.md", "loop.md")
    disk.link(".claude/agents/linked.md", disk.agent("target", disk.outside))
    disk.agent("nested", ".claude/agents/team/deeper")
    for ignored in ("notes.txt", "._linked.md", "images/logo.png"):
        disk.put(f".claude/agents/{ignored}", "")
    causes = {name: cause for name, (_, cause) in bad.items()}
    causes |= {
        "pipe.md": "regular file",
        "dangling.md": "broken link",
        "loop.md": "links",
        "team": "subfolders",
    }
    problems = disk.problems()
    assert set(disk.paths()) == {"linked"}
    assert problems.keys() == causes.keys()
    assert [name for name, cause in causes.items() if cause not in problems[name]] == []


def test_a_missing_agents_dir_is_named(disk):
    assert disk.problems(agents_dir=(str(disk.outside / "gone"),)) == {"gone": "skipped: it does not exist"}


def test_a_diagnostic_prints_as_one_harmless_line(disk):
    disk.put(".claude/agents/a\n\x1b[2J.md", "")
    assert "a\\n\\x1b[2J.md: skipped" in str(disk.scan().diagnostics[0])


def test_every_change_shows_at_the_next_scan(disk):
    discovery = disk.discovery()
    for turns in range(1, 10):
        path = disk.agent("a", header=f"max_turns: {turns}")
        os.utime(path, (0, 0))
        assert discovery.scan(disk.repo).agent("a").agent.max_turns == turns
    path.unlink()
    assert discovery.scan(disk.repo).agents == ()


def test_threads_share_one_parse_and_each_gets_the_diagnostics(disk):
    disk.agent("a", header="tools:")
    with ThreadPoolExecutor(4) as pool:
        catalogs = list(pool.map(disk.discovery().scan, [disk.repo] * 20))
    assert len({id(catalog.agent("a").agent) for catalog in catalogs}) == 1
    assert {len(catalog.diagnostics) for catalog in catalogs} == {1}


def test_a_file_that_is_no_longer_asked_for_is_forgotten(disk):
    files = Files()
    parsed = weakref.ref(files.load(str(disk.put("a", "text")), lambda path, text: set(text)))
    assert parsed()
    for _ in range(2 * SCANS_REMEMBERED):
        files.begin_scan()
    assert parsed() is None


def test_bundled_reviewers_can_only_read_the_workspace(disk):
    catalog = disk.scan(no_bundled_agents=False)
    tools = [
        *map(KnownTool, ["read_file", "git_inspect", "web_fetch", "edit"]),
        KnownTool("s", "bifrost", "s"),
    ]
    for name in ("explore", "bug-hunter", "security-reviewer", "log-analyst"):
        agent = catalog.agent(name).agent
        assert (select(tools, agent.tools), agent.read_only) == (["read_file", "git_inspect", "s"], True)
    assert catalog.agent("general-purpose").agent.tools is None
    assert [*catalog.diagnostics, *check_tools(catalog, [])] == []


def test_bundled_agents_load_without_the_yaml_parser(disk):
    code = """if True:
        import sys
        from anvil.catalog.discovery import Discovery
        from anvil.config.settings import Settings
        print(len(Discovery(Settings(), None).scan(sys.argv[1]).agents), "ruamel.yaml" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", code, disk.repo], text=True) == "5 False\n"
