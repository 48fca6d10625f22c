import re

from anvil.mcp.tool import qualified
from tests.mcp_tools.rig import about, odd, offered

WORDS = ["", "a", "_", "a_", "_a", "a__a", "a.a", "a_a", "é", "a\n", "\ud83d", "a" * 70, "a" * 71]


def test_a_plain_pair_keeps_its_plain_name_unless_that_is_taken():
    assert qualified("git-hub", "get__issue", ()) == "mcp__git-hub__get__issue"
    assert qualified("a", "b", {"mcp__a__b"}).startswith("mcp__a__b-")


def test_every_pair_has_a_legal_name_of_its_own():
    names = {qualified(server, tool, ()) for server in WORDS for tool in WORDS}
    assert len(names) == len(WORDS) ** 2
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)


def test_a_tool_cannot_pose_as_another_by_copying_its_digest():
    name = qualified("s", "notes.get", ())
    assert qualified("s", name.removeprefix("mcp__s__"), ()) != name


def test_names_and_order_do_not_depend_on_what_else_came_up(new_hub, tmp_path):
    first, second = odd(tools=["b__c", "x.y", "x_y"]), odd(tools=["c"])
    alone = offered(new_hub().attach(tmp_path, {"a__b": second}))
    together = offered(new_hub().attach(tmp_path, {"a__b": second, "a": first}))
    assert [about(tool)["name"] for tool in together.values()] == ["b__c", "x.y", "x_y", "c"]
    assert list(alone) == list(together)[-1:]


def test_a_safe_tool_that_the_server_does_not_have_is_reported(new_hub, tmp_path, caplog):
    offered(new_hub().attach(tmp_path, {"toy": odd({"safe_tools": ("add", "ad")}, tools=["add"])}))
    (warning,) = [record.getMessage() for record in caplog.records if record.name == "anvil"]
    assert "has no tool 'ad'" in warning
