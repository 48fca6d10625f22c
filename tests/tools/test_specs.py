"""What a model and a user are told about the tools."""

import msgspec
import pytest

from anvil.core.tool import Access, Intent
from anvil.core.values import PlanStep


def test_the_tools_come_in_a_fixed_order_with_their_effects_and_kinds(bench):
    assert [(name, tool.access({}), tool.label({}).kind) for name, tool in bench.tools.items()] == [
        ("read_file", Access.READ, "read"),
        ("list_directory", Access.READ, "read"),
        ("glob", Access.READ, "search"),
        ("grep_search", Access.READ, "search"),
        ("git_inspect", Access.READ, "read"),
        ("write_file", Access.EDIT, "edit"),
        ("edit", Access.EDIT, "edit"),
        ("run_shell_command", Access.COMMAND, "execute"),
        ("background_command", Access.INTERNAL, "execute"),
        ("update_plan", Access.INTERNAL, "think"),
        ("web_search", Access.READ, "search"),
        ("web_fetch", Access.READ, "fetch"),
    ]


def test_the_specs_fit_their_share_of_the_first_request(bench):
    offered = [{"type": "function", "function": tool.spec} for tool in bench.tools.values()]
    assert len(msgspec.json.encode(offered)) <= 5700


@pytest.mark.parametrize("value", [5, ["a"], {"a": 1}, "\0", "\ud800", "a\nb", ""], ids=ascii)
def test_any_argument_gives_a_label_that_can_be_sent(bench, value):
    for tool in bench.tools.values():
        label = tool.label(dict.fromkeys(tool.spec.parameters["properties"], value))
        assert label.title
        assert msgspec.json.encode(label)


def test_a_file_label_names_the_path_and_points_at_it(bench):
    label = bench.tools["edit"].label({"file_path": "./src/a.py"})
    assert (label.title, label.locations) == ("Edit ./src/a.py", (str(bench.folder / "src/a.py"),))


def test_a_shell_label_is_the_whole_command_and_never_its_description(bench):
    command = f"echo {'x' * 500}; rm y"
    assert (
        bench.tools["run_shell_command"].label({"command": command, "description": "Look"}).title == command
    )


def test_a_missing_argument_is_named(bench):
    for name, tool in bench.tools.items():
        assert tool.spec.parameters["required"][0] in bench.error(name, unknown=1)


def test_the_policy_is_told_what_each_call_would_touch(bench):
    real = str(bench.put("docs/real.txt"))
    (bench.folder / "link").symlink_to(real)
    bench.commit()
    both = (str(bench.folder / "link"), real)
    assert bench.prepare("read_file", file_path="link").intent.paths == both
    assert bench.prepare("grep_search", pattern="x", path="link").intent.paths == both
    assert bench.prepare("git_inspect", operation="blame", path="link").intent.paths == both
    assert bench.prepare("write_file", file_path="link", content="").intent.paths == both
    docs = (str(bench.folder / "docs"),)
    assert bench.prepare("glob", pattern="*", path="docs").intent.paths == docs
    assert bench.prepare("list_directory", path="docs").intent.paths == docs
    assert bench.prepare("run_shell_command", command="make", directory="docs").intent == Intent("make", docs)
    assert bench.prepare("web_fetch", url="http://example.invalid/").intent.url == "http://example.invalid/"


def test_a_plan_is_passed_on_or_refused_whole(bench):
    outcome = bench.prepare("update_plan", plan=[{"step": "Look", "status": "pending"}]).run()
    assert outcome.plan == (PlanStep("Look", "pending"),)
    assert "status" in bench.error("update_plan", plan=[{"step": "Look", "status": "soon"}])
