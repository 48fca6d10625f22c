"""Against the real Bifrost."""

import json
import os
import subprocess
import threading

import psutil
import pytest

import anvil
from anvil.core.errors import ToolError
from anvil.core.tool import Access
from anvil.mcp import bifrost
from anvil.mcp.hub import find_executable
from anvil.testing import Call, ScriptedModel
from tests.mcp_tools.rig import odd, offered, run

pytestmark = pytest.mark.skipif(not find_executable(), reason="the bifrost extra is not installed")


def git(repo, *args):
    return subprocess.check_output(["git", *args], cwd=repo, text=True)


@pytest.fixture
def repo(tmp_path):
    folder = tmp_path / "repo"
    (folder / "sub").mkdir(parents=True)
    (folder / "top.py").write_text("".join(f"def shape_{n}():\n    return {n}\n" for n in range(6)))
    (folder / "sub" / "inner.py").write_text("def inner():\n    pass\n")
    for args in (["init"], ["add", "."], ["commit", "-m", "First"]):
        git(folder, *args)
    return folder


@pytest.fixture
def hub(new_hub):
    return new_hub(no_bifrost=False)


def test_the_safe_table_fits_the_real_list_and_an_unlisted_tool_stays_serial(hub, repo, monkeypatch):
    tools = offered(hub.attach(repo, {}))
    assert {name for name, tool in tools.items() if tool.access({}) is Access.READ} == set(bifrost.SAFE_TOOLS)
    assert tools["refresh"].access({}) is Access.EXTERNAL
    assert "activate_workspace" not in tools
    assert {tool.server for tool in tools.values()} == {"bifrost"}
    monkeypatch.setattr(bifrost, "SAFE_TOOLS", {"get_summaries": "Summarizes."})
    assert offered(hub.attach(repo / "sub", {}))["search_symbols"].access({}) is Access.EXTERNAL


def test_six_sessions_query_one_process_side_by_side_and_leave_the_workspace_clean(hub, repo, pool):
    together = threading.Barrier(6)

    def query(n):
        tool = offered(hub.attach(repo, {}))["get_symbol_sources"]
        together.wait()
        return run(tool, symbols=[f"shape_{n}"]).text

    assert all(f"return {n}" in text for n, text in enumerate(pool.map(query, range(6))))
    assert [child.name() for child in psutil.Process().children()].count("bifrost") == 1
    hub.close()
    assert git(repo, "status", "--porcelain", "--ignored") == ""


def test_all_its_tools_take_under_8_kb_of_a_request(hub, repo):
    specs = [tool.spec for tool in offered(hub.attach(repo, {})).values()]
    functions = [{"name": s.name, "description": s.description, "parameters": s.parameters} for s in specs]
    assert len(specs) == len(bifrost.SAFE_TOOLS) + 1
    assert len(json.dumps([{"type": "function", "function": each} for each in functions])) < 8000


def test_lanes_share_one_walk_until_the_session_changes_something(repo, monkeypatch):
    walks, walk = [], bifrost.walk
    monkeypatch.setattr(bifrost, "walk", lambda *args: walks.append(None) or walk(*args))
    monkeypatch.setattr(bifrost, "SHARED_WALK_SECS", 3600)
    lanes = [Call("task", subagent_type="explore", description="d", prompt="p")] * 6
    write = Call("write_file", file_path="new/a.py", content="def fresh():\n    pass\n")
    query = Call("search_symbols", patterns=["fresh"])
    model = ScriptedModel(
        [lanes, [*lanes, write], "done"], {"explore": lambda asked: asked.results[0] if asked.turn else query}
    )
    with anvil.Runtime(model=model) as runtime:
        runtime.new_session(repo, permission_mode="acceptEdits").run("go")
    assert len(walks) == 2
    assert ["def fresh" in result for result in model.requests[-1].results] == [False, *[True] * 6]


def test_a_query_sees_the_write_just_before_it(hub, repo):
    search = offered(hub.attach(repo, {}))["search_symbols"]
    for n in range(5):
        (repo / "new.py").write_text(f"def fresh_{n}():\n    pass\n")
        assert f"def fresh_{n}" in run(search, patterns=["fresh"]).text


@pytest.mark.parametrize(
    "names", [["new/a.py"], ["sub/new/deep/a.py"], [f"{n}.py" for n in range(300)]], ids=len
)
def test_a_query_sees_a_new_folder_or_many_files_and_later_writes_there(hub, repo, names):
    search = offered(hub.attach(repo, {}))["search_symbols"]
    run(search, patterns=["inner"])
    for symbol in "first", "second":
        for name in names:
            (repo / name).parent.mkdir(parents=True, exist_ok=True)
            (repo / name).write_text(f"def {symbol if name == names[-1] else 'other'}():\n    pass\n")
        assert f"def {symbol}" in run(search, patterns=[symbol]).text


def test_trust_and_names_follow_the_real_server_and_not_a_namesake(hub, repo):
    session = hub.attach(repo, {"bifrost": odd(tools=["search_symbols"])})
    assert offered(session)["mcp__bifrost__search_symbols"].access({}) is Access.EXTERNAL
    clashing = [
        tool for tool in offered(session, {"search_symbols"}).values() if tool.bare == "search_symbols"
    ]
    assert [tool.access({}) for tool in clashing] == [Access.EXTERNAL, Access.READ]
    assert offered(hub.attach(repo, {}), {"search_symbols"})["mcp__bifrost__search_symbols"].access({}).safe


def test_a_session_in_a_subfolder_reads_nothing_above_it_even_through_links(hub, repo):
    (repo / "sub" / "link.py").symlink_to(repo / "top.py")
    (repo / "sub" / "alias.py").symlink_to("inner.py")
    (repo / "notes").mkdir()
    (repo / "notes" / "plan.txt").write_text("secret")
    (repo / "sub" / "door").symlink_to(repo / "notes")
    tools = offered(hub.attach(repo / "sub", {}))
    assert "inner" in run(tools["get_summaries"], targets=["alias.py"]).text
    for target in ("../top.py", str(repo / "top.py")):
        assert "shape_0" not in run(tools["get_summaries"], targets=[target]).text
    for target in ("link.py", "li*.py", "door", "door/../top.py", "door/plan.txt", "door\\plan.txt"):
        with pytest.raises(ToolError, match="withheld"):
            run(tools["get_summaries"], targets=[target])
    with pytest.raises(ToolError, match="withheld"):
        run(tools["search_symbols"], patterns=["shape"])


def test_anvils_own_config_is_withheld_from_a_session_in_the_home_folder(hub, home):
    (home / "anvil").mkdir()
    (home / "anvil" / "config.yaml").write_text("token: secret\n")
    with pytest.raises(ToolError, match="withheld"):
        run(offered(hub.attach(home, {}))["get_summaries"], targets=["anvil/config.yaml"])


def test_a_repositorys_settings_make_it_run_nothing(hub, repo, tmp_path):
    (repo / ".gitattributes").write_text("*.py filter=spy\n")
    for key in ("filter.spy.clean", "core.fsmonitor"):
        git(repo, "config", key, f"touch '{tmp_path}/ran'; cat")
    os.utime(repo / "top.py", (0, 0))
    index = (repo / ".git" / "index").read_bytes()
    assert "def inner" in run(offered(hub.attach(repo, {}))["search_symbols"], patterns=["inner"]).text
    assert not (tmp_path / "ran").exists()
    assert (repo / ".git" / "index").read_bytes() == index


def test_an_answer_that_draws_on_a_denied_file_is_withheld(repo):
    model = ScriptedModel(
        [[Call("get_symbol_sources", symbols=[name]) for name in ("shape_1", "inner.inner")], "done"]
    )
    with anvil.Runtime(model=model, deny=["Read(top.py)"]) as runtime:
        runtime.new_session(repo).run("go")
    withheld, given = model.requests[-1].results
    assert ("return 1" in withheld, "Read(top.py)" in withheld, "def inner" in given) == (False, True, True)


def test_the_root_reaches_the_other_tools_through_an_index_that_rules_see_through(repo):
    def through(tool, **arguments):
        return Call("more_code_tools", tool=tool, **arguments)

    paths = {"paths": ["sub/inner.py"]}
    step = [
        through("list_function_sources"),
        through("list_function_sources", arguments=json.dumps(paths)),
        through("list_function_sources", arguments=paths),
        Call("list_function_sources", **paths),
        through("list_function_sources", arguments="paths=sub"),
        through("run_shell_command", arguments='{"command": "touch x"}'),
        through("usage_graph", arguments="{}"),
    ]
    model = ScriptedModel([through("refresh", arguments="{}"), step, "done"])
    with anvil.Runtime(model=model, deny=["mcp__bifrost__usage_graph"]) as runtime:
        result = runtime.new_session(repo, permission_mode="readOnly").run("go")
    described, *sources, unreadable, unlisted, denied = model.requests[-1].results
    assert "include_tests" in described
    assert ["def inner" in source for source in sources] == [True] * 3
    assert "one JSON object" in unreadable
    assert "must be one of" in unlisted
    assert "usage_graph" not in denied
    assert [call.tool for call in result.denied] == ["refresh"]
