"""Agent files as people write them: they load, and they never lose a limit."""

import contextlib
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from anvil.catalog.definitions import parse_agent
from anvil.catalog.tool_names import KnownTool, select

ALL = ["read_file", "grep_search", "write_file", "run_shell_command"]
READERS = ALL[:2]
DIALOGUE = 'Use it. Examples:\n\n<example>\nContext: a review\nuser: "check" it\nassistant: ok\n</example>'


def parse(header, lane_controls=True):
    return parse_agent("/agents/stem.md", f"---\n{header}\n---\nBody.\n", lane_controls=lane_controls)


def granted(header):
    agent = parse(header).agent
    return select([KnownTool(name) for name in ALL], agent.tools, agent.disallowed_tools)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("Use when: tests fail", "Use when: tests fail"),
        ("Fixes issue #42 in C#", "Fixes issue #42 in C#"),
        ("Reviews code  # for the list", "Reviews code"),
        ("Wraps over\n  two lines of\n  tools", "Wraps over two lines of tools"),
        ("\n  Starts below: like this", "Starts below: like this"),
        ("Runs\non unindented", "Runs on unindented"),
        ("Ends here\nAuthor: me", "Ends here"),
        ("Use when: asked\ncategory: review", "Use when: asked"),
        ('"Quoted: \\"yes\\" \\ud83d\\ude00"', 'Quoted: "yes" \U0001f600'),
        ('"Open\nuser: hi\nclosed"', "Open user: hi closed"),
        ('"Say "hi" first"', 'Say "hi" first'),
        ("'It's quoted'", "It's quoted"),
        ("[WIP] Reviews code", "[WIP] Reviews code"),
        ("**Bold** start", "**Bold** start"),
        ("`code` first, @you", "`code` first, @you"),
        ("|\n  One\n  tools: Bash", "One\ntools: Bash"),
        (">-\n  Folded\n<example>\nuser: hi\n</example>", "Folded <example> user: hi </example>"),
        (">\n  Folded # too\n  here\n\n  Next", "Folded # too here\nNext"),
        ('"One\\nTwo"', "One\nTwo"),
        ("2024", "2024"),
        (
            DIALOGUE,
            'Use it. Examples:\n<example> Context: a review user: "check" it assistant: ok </example>',
        ),
    ],
)
def test_a_description_is_read_whole_and_the_keys_after_it_count(written, meant):
    agent = parse(f"description: {written}\ntools: Read\nmaxTurns: 3").agent
    assert (agent.description, agent.tools, agent.max_turns) == (meant, ("Read",), 3)


@pytest.mark.parametrize("description", ["Plain", DIALOGUE, '"Quoted"', "|\n  Block"])
@pytest.mark.parametrize(
    "limit",
    [
        "tools: read, GREP,",
        "tools: Read Grep",
        "tools: Read; Grep  # not Bash",
        "tools: Read,\n  Grep",
        "tools: Read,\nGrep",
        "tools:Read,Grep",
        "tools :\tRead, Grep",
        '"tools": "Read, Grep"',
        'tools: "Read", "Grep"',
        "tools: [Read, Grep",
        "tools: [\n  Read,\n  Grep\n]",
        "tools: # readers\n- Read\n# - Bash\n- Grep",
        "tools:\n\t- Read\n\t- Grep",
        "tools:\n  read: true\n  grep: true\n  bash: false",
        'tools: {"*": true, write: false, bash: false}',
        "tools: Read, Bash(echo $(date), Write, x), Grep, Bash (read-only)",
        "Tools: Read, Grep",
        "allowed-tools: Read Grep Bash(git diff *)",
        "tools: Read, Grep, Bash\ntools: Write, grep, Read",
        "tools: *\nallowedTools: Read, Grep",
        "readers: &r [Read, Grep]\ntools: *r",
        "base: &b {tools: [Read, Grep]}\n<<: *b",
        'argument-hint: [file] "unclosed\ntools: [Read, Grep]\ncolor: #ff0000',
        'note: "unclosed\ntools: [Read, Grep]\nother: # "',
        "disallowedTools: Write, Bash(rm:*)",
        "disallowed-tools: Write Bash",
        "disallowed_tools: [Write]\nDisallowedTools: Bash",
        "disallowedTools: Write,\nBash",
    ],
)
def test_a_limit_holds_however_it_is_written(description, limit):
    assert granted(f"description: {description}\n{limit}") == READERS
    assert granted(f"{limit}\ndescription: {description}") == READERS


@pytest.mark.parametrize(
    "line", ["", "tools: *", 'tools: "*"', "tools: [*]", "tools:\n- *", "disallowedTools:"]
)
def test_no_list_or_a_star_means_all_tools(line):
    assert granted(f"description: x\n{line}") == ALL


@pytest.mark.parametrize("value", ["", "[]", '""', "null", "Every tool", "none", "*readers", "{bash: false}"])
def test_a_list_that_names_no_tool_grants_none(value):
    assert granted(f"description: x\ntools: {value}") == []


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("  tools: Read", "tools is inside another value"),
        ("\tTools: Read", "Tools is inside another value"),
        ("- tools: Read", "tools is inside another value"),
        ("tools = Read", "tools is inside another value"),
        ("tools Read, Grep", "tools is inside another value"),
        ("? tools\n: Read", "tools is inside another value"),
        ("skills: [a,\n  permissionMode: plan", "permissionMode is inside another value"),
        ("Example:\ntext\n  disallowedTools: Bash", "disallowedTools is inside another value"),
        ("and more\nand more\n---\ntools: Read", "tools is inside another value"),
        ("tools: All tools except Write, Bash", "not a tool name"),
        ("tools: Read\n  Avoid: Write, Bash", "not a tool name"),
        ("tools: [[Read]]", "list of names"),
        ("disallowedTools: {Bash: true}", "list of names"),
        ("disallowedTools: anything that writes", "not a tool name"),
        ("disallowedTools: Write/Edit", "not a tool name"),
        ("disallowedTools: all", "not a tool name"),
        ("disallowedTools: Bash(rm, Write", "unbalanced"),
        ("<<: *missing", "line 3: found undefined alias"),
        *((f"max_turns: {value}", "positive integer") for value in ("0", "-2", "2.5", "many", "true", "")),
        ("timeout_secs: soon", "timeout_secs"),
        ("timeout_secs: nan", "timeout_secs"),
        ("token_budget: -1", "token_budget"),
    ],
)
def test_a_limit_that_cannot_be_understood_refuses_the_file(lines, cause):
    with pytest.raises(ValueError, match=cause):
        parse(f"description: x\n{lines}")


@pytest.mark.parametrize("opener", ['"', "'", "[", "{"])
def test_an_unclosed_description_is_refused_with_its_line(opener):
    with pytest.raises(ValueError, match=r"^line 3: "):
        parse(f"name: a\ndescription: {opener}Reviews code\ntools: Read")


@pytest.mark.parametrize(
    ("mode", "read_only", "caveats"),
    [("plan", True, 0), ('"Plan"', True, 0), ("plann", True, 1), ("bypassPermissions", False, 0)],
)
def test_only_a_known_permission_mode_lets_an_agent_write(mode, read_only, caveats):
    definition = parse(f"description: x\npermissionMode: {mode}")
    assert (definition.agent.read_only, len(definition.caveats)) == (read_only, caveats)


def test_the_lowest_of_two_turn_limits_wins():
    assert parse("description: x\nmaxTurns: 9\nmax_turns: '4' # few").agent.max_turns == 4


def test_lane_limits_are_read_only_with_lane_controls():
    agent = parse("description: x\ntimeout_secs: 1.5\ntoken_budget: 900\nmodel: haiku").agent
    assert (agent.timeout_secs, agent.token_budget, agent.model) == (1.5, 900, "haiku")
    assert parse("description: x\ntimeout_secs: soon", lane_controls=False).agent.timeout_secs == 0


@pytest.mark.parametrize(
    ("line", "name"), [("", "stem"), ("name: a b/../c", "a b/../c"), ("name: 007", "007")]
)
def test_the_name_is_any_text_and_defaults_to_the_stem(line, name):
    assert parse(f"{line}\ndescription: x").agent.name == name


@pytest.mark.parametrize(
    "header", ['{"description": "x", "tools": ["Read", "Grep"]}', "  description: x\n  tools: Read, Grep"]
)
def test_front_matter_may_be_json_or_indented(header):
    assert granted(header) == READERS


PROSE = st.text("ab :#'\"-[]{},|>*&!%@`\\\né", min_size=1, max_size=200)


@given(PROSE.filter(lambda text: "a" in text and "#" not in text), st.booleans())
def test_what_a_yaml_library_writes_is_read_back(description, flow):
    yaml, header = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = flow
    yaml.dump({"description": description, "tools": ["Read"]}, header)
    agent = parse(header.getvalue()).agent
    assert (agent.description, agent.tools) == (description.strip(), ("Read",))


@given(PROSE, PROSE, st.sampled_from(["tools: Read", "tools: [Read]", "tools:\n  - Read"]))
def test_no_text_before_a_limit_can_hide_it(description, other, limit):
    with contextlib.suppress(ValueError):
        assert granted(f"description: {description}\nother: {other}\n{limit}") == ["read_file"]


@pytest.mark.parametrize(
    ("key", "meant"),
    [("tool", "tools"), ("disalowedTools", "disallowedTools"), ("color", None), ("skills", None)],
)
def test_a_key_that_looks_like_a_misspelt_limit_is_pointed_out(key, meant):
    caveats = parse(f"description: Helps.\n{key}: Read").caveats
    assert [caveat.rpartition(" ")[2] for caveat in caveats] == ([f"{meant}?"] if meant else [])
