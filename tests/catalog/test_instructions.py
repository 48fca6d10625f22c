import os


def test_instructions_are_joined_from_the_root_down(disk):
    for path in ("../AGENTS.md", "AGENTS.md", "CLAUDE.md", "pkg/CLAUDE.md", "pkg/deeper/AGENTS.md"):
        disk.put(path, f"Text of {path}\n")
    assert disk.scan("pkg").instructions == (
        "# Instructions from AGENTS.md\n\nText of AGENTS.md\n\n"
        "# Instructions from pkg/CLAUDE.md\n\nText of pkg/CLAUDE.md"
    )


def test_a_link_inside_the_project_is_followed_once(disk):
    disk.put("CLAUDE.md", "RULES")
    disk.link("AGENTS.md", "CLAUDE.md")
    disk.link("pkg/AGENTS.md", "../CLAUDE.md")
    assert disk.scan("pkg").instructions.count("RULES") == 1


def test_outside_links_huge_files_and_pipes_are_skipped(disk):
    disk.link("AGENTS.md", disk.put(disk.outside / "repo-secret", "SECRET"))
    disk.put("a/AGENTS.md", "x" * (256 * 1024 + 1))
    (disk.repo / "a/b").mkdir()
    os.mkfifo(disk.repo / "a/b/AGENTS.md")
    catalog = disk.scan("a/b")
    assert (catalog.instructions, len(catalog.diagnostics)) == ("", 3)
