"""What a model and a user are told about the tools."""

import msgspec
import pytest

from actors.records import PlanStep
from actors.tool import Effect


def test_the_tools_come_in_a_fixed_order_with_their_effects_and_kinds(bench):
    assert [(name, tool.effect, tool.label({}).kind) for name, tool in bench.tools.items()] == [
        ("read_file", Effect.READ, "read"),
        ("list_directory", Effect.READ, "read"),
        ("glob", Effect.READ, "search"),
        ("grep_search", Effect.READ, "search"),
        ("git_inspect", Effect.READ, "read"),
        ("write_file", Effect.EDIT, "edit"),
        ("edit", Effect.EDIT, "edit"),
        ("run_shell_command", Effect.COMMAND, "execute"),
        ("update_plan", Effect.INTERNAL, "think"),
    ]


def test_the_specs_fit_their_share_of_the_first_request(bench):
    offered = [{"type": "function", "function": tool.spec} for tool in bench.tools.values()]
    assert len(msgspec.json.encode(offered)) <= 3600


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


def test_a_plan_is_passed_on_or_refused_whole(bench):
    outcome = bench.prepare("update_plan", plan=[{"step": "Look", "status": "pending"}]).run()
    assert outcome.plan == (PlanStep("Look", "pending"),)
    assert "status" in bench.error("update_plan", plan=[{"step": "Look", "status": "soon"}])
