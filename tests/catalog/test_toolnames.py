import pytest

from anvil.catalog.discovery import check_tools
from anvil.catalog.tool_names import KnownTool, select

BUILT_IN = ["read_file", "edit", "run_shell_command", "git_inspect"]
GET, READ, EDIT, OTHER = "mcp__my_db__get_row", "mcp__my_db__read", "mcp__my_db__edit", "mcp__my_db__x__put"
TOOLS = [
    *map(KnownTool, [*BUILT_IN, "ticket"]),
    KnownTool(GET, "my.db", "get.row"),
    KnownTool(READ, "my.db", "read"),
    KnownTool(EDIT, "my.db", "edit"),
    KnownTool(OTHER, "my_db__x", "put"),
    KnownTool("search_symbols", "bifrost", "search_symbols"),
]


@pytest.mark.parametrize(
    ("entry", "names"),
    [
        ("BASH", ["run_shell_command", "git_inspect"]),
        ("Read_File", ["read_file"]),
        ("read", ["read_file"]),
        ("edit", ["edit"]),
        ("Ticket", ["ticket"]),
        ("get.row", [GET]),
        ("mcp__my.db__get.row", [GET]),
        ("MCP__my_db__get_row", [GET]),
        ("mcp__my.db", [GET, READ, EDIT]),
        ("mcp__my_db__*", [GET, READ, EDIT]),
        ("mcp__my_db__get*", [GET]),
        ("mcp__bifrost", ["search_symbols"]),
        ("mcp__my", []),
        ("mcp__*", []),
        ("Bash(make:*)", []),
    ],
)
def test_an_entry_grants_what_it_names_and_no_more(entry, names):
    assert select(TOOLS, [entry]) == names


def test_denying_comes_last_and_takes_scopes_and_wildcards():
    assert select(TOOLS, None, ["Bash(rm:*)", "mcp__*"]) == ["read_file", "edit", "ticket"]
    assert select(TOOLS, ["Read"], ["*"]) == []


def test_unknown_and_scoped_entries_give_one_diagnostic(disk):
    path = disk.agent("odd", header="tools: Read, Teleport, Bash(make:*)\ndisallowedTools: Wrte, Bash(rm:*)")
    disk.agent("fine", header="tools: WebFetch, Task, Agent, put, mcp__my.db")
    (diagnostic,) = check_tools(disk.scan(), TOOLS)
    assert diagnostic.path == str(path)
    assert diagnostic.message == (
        "loaded, but no tool is named 'Teleport', 'Wrte'; a scoped entry grants nothing: 'Bash(make:*)'"
    )
