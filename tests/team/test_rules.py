import subprocess

import pytest

import anvil
from anvil.catalog.tool_names import KnownTool
from anvil.permissions.rules import Origin
from anvil.permissions.written_rules import Places, compile_rules, parse_rules
from anvil.testing import Call
from tests.team.conftest import read, shell, task, write
from tests.web.site import Site

FLAG, PROJECT, USER = (
    Origin("a flag"),
    Origin("a file", "/w/top", "/w/top"),
    Origin("a file", "/h/me/.claude"),
)
TOOLS = [KnownTool("mcp__db__get", "db", "get"), KnownTool("mcp__db__drop", "db", "drop"), KnownTool("edit")]


def compiled(effect, rule, origin=FLAG):
    places = Places("/w/top/here", "/h/me", ("/w/top",))
    return getattr(compile_rules(parse_rules(effect, rule, origin), TOOLS, places), effect)


def commit(repo):
    subprocess.run("git add -A && git commit -qm x", shell=True, cwd=repo, check=True)


@pytest.mark.parametrize(
    ("effect", "path", "origin", "covered", "spared"),
    [
        ("deny", ".env", FLAG, ["here/.env", "here/a/.ENV", ".env", "/else/.env"], ["here/.envy"]),
        ("deny", "./.env", PROJECT, [".env", "here/.env"], ["env"]),
        ("deny", "secrets/**", PROJECT, ["secrets/a/b", "here/secrets/a"], ["/secrets/a", "secrets.md"]),
        ("deny", "a/*.{key,pem}", PROJECT, ["a/x.pem"], ["b/a/x.pem", "a/b/x.pem"]),
        ("deny", "/a", PROJECT, ["a", "a/b"], ["here/a", "/a"]),
        ("deny", "/a", USER, ["/h/me/.claude/a"], ["a", "here/a"]),
        ("deny", "/w/top/a", FLAG, ["a"], ["here/a"]),
        ("deny", "//etc/*.conf", FLAG, ["/etc/a.conf"], ["etc/a.conf"]),
        ("deny", "~/.aws", FLAG, ["/h/me/.aws/config"], [".aws"]),
        ("deny", "../x", FLAG, ["x"], ["here/x"]),
        ("deny", "**/*a*a*a*a*a*a*a*a*a*b", FLAG, ["aaaaaaaaab"], ["b" + "a" * 250]),
        ("allow", "src/**", PROJECT, ["src/a/b"], ["here/src/a", "SRC/a", "srcs/a"]),
        ("allow", "*.md", FLAG, ["here/a.md", "here/b/a.md"], ["a.md", "/else/a.md"]),
        ("allow", "./a.md", FLAG, ["here/a.md"], ["here/b/a.md"]),
    ],
)
def test_where_a_path_rule_starts_and_what_it_covers(effect, path, origin, covered, spared):
    patterns = compiled(effect, f"Edit({path})", origin).edits
    found = [
        name for name in (*covered, *spared) if patterns.match(name if name[0] == "/" else f"/w/top/{name}")
    ]
    assert found == covered


def test_domains_and_the_tools_of_a_server():
    hosts = [
        "https://A.org./x",
        "https://u@b.a.org:8/",
        "https://a.org.evil.test",
        "https://xa.org",
        "a.org/x",
    ]
    for rule, covered in ("a.org", [0, 4]), ("*.a.org", [1]), ("*", [0, 1, 2, 3, 4]):
        rules = compiled("deny", f"WebFetch(domain:{rule})")
        assert [index for index, url in enumerate(hosts) if rules.match_url(url)] == covered
    named = [
        len(compiled("deny", rule).tools) for rule in ("mcp__db", "mcp__db__g*", "mcp__*", "*", "mcp__d")
    ]
    assert (named, compiled("allow", "mcp__*").tools) == ([2, 1, 2, 3, 0], {})


@pytest.mark.parametrize(
    "rule", ["Read()", "Read(!a)", "WebFetch(a.org)", "mcp__a__b(c)", "Bash(rm", "Read:.env"]
)
def test_a_flag_that_is_no_rule_is_an_error(rule):
    with pytest.raises(anvil.UsageError, match="deny"):
        anvil.Runtime(deny=[rule])


@pytest.mark.parametrize("mode", ["readOnly", "inherit", "worktree"])
def test_a_denied_file_reaches_no_model_by_any_tool_or_link(team, mode):
    team.put("app/.env", "A=SECRET\n")
    team.put("app/real", "A=SECRET\n")
    (team.repo / "alias").symlink_to("app/.env")
    (team.repo / "key").symlink_to("app/real")
    commit(team.repo)
    team.put("app/.env", "A=SECRET2\n")
    looks = [
        *map(read, ("app/.env", "alias", "app/real", team.repo / "app/.env")),
        Call("edit", file_path="app/.env", old_string="A=SECRT", new_string="x"),
        *(Call("grep_search", pattern="A=", path=path) for path in ("", "app", "alias")),
        *(Call("git_inspect", operation=name) for name in ("show", "diff")),
        Call("git_inspect", operation="show", revision="HEAD:app/.env"),
        Call("git_inspect", operation="blame", path="app/.env"),
    ]
    results = team.play(
        *looks, task(mode=mode), lane=[looks], deny=["Read(app/.env)", "Read(key)"], worktree_lanes=True
    )
    assert len(team.lane_results) == len(looks)
    assert [text for text in (*results, *team.lane_results) if "SECRET" in text] == []


def test_deny_beats_ask_which_beats_allow_and_the_mode(team):
    calls = [write(name) for name in "abc"]
    team.play(*calls, answer="allow", deny=["Edit(a)"], ask=["Edit(a)", "Edit(b)"], allow=["Write"])
    assert (team.asked, team.has(*"abc"), len(team.result.denied)) == (["Write b"], ["b", "c"], 1)


def test_ask_lifts_no_refusal(team):
    team.play(write("a"), answer="allow", mode="readOnly", ask=["Edit(a)"])
    assert (team.asked, team.has("a")) == ([], [])


def test_a_read_that_asks_is_serial_and_is_refused_in_a_read_only_lane(team):
    team.put("a", "old")
    team.put("b", "old")
    step = [read("b"), read("a"), write("a", "new"), write("b", "new"), task()]
    results = team.play(*step, answer="allow", ask=["Read(a)"], lane=[read("a")], store=True)
    assert (team.asked, results[0], results[3]) == (["Read a"], "old", "new")
    assert "cannot ask" in team.lane_results[0]


def test_a_read_that_asks_only_through_a_link_is_serial_too(team):
    team.put("private/a", "old")
    (team.repo / "link").symlink_to("private")
    step = [read("b"), read("link/a"), write("private/a", "new"), write("b", "new"), read("../outside")]
    results = team.play(*step, answer="allow", ask=["Read(/private)"])
    assert (team.asked, results[0], results[3]) == (["Read link/a"], "old", "new")


def test_a_name_with_odd_signs_is_a_servers_or_an_error(team):
    assert parse_rules("deny", "mcp__@acme/db", Origin("a flag"))[0].value == "mcp__@acme/db"
    with pytest.raises(anvil.UsageError, match="is no rule"):
        team.play(shell("./run.sh"), mode="default", allow=["./run.sh"])


def test_a_search_leaves_out_what_a_read_would_ask_about(team):
    team.put("a", "WORD")
    searches = Call("grep_search", pattern="WOR", path="a"), Call("grep_search", pattern="WOR")
    near_miss = Call("edit", file_path="a", old_string="WORT", new_string="x")
    results = team.play(near_miss, *searches, answer="allow", ask=["Read(a)"])
    assert (len(team.asked), ["WORD" in text for text in results]) == (1, [False, True, False])


@pytest.mark.parametrize("effect", ["deny", "ask"])
def test_no_redirect_leads_to_a_host_that_a_rule_covers(team, effect):
    with Site() as site:
        url = site.redirect("/away", site.page("PAGE").replace("127.0.0.1", "localhost"))
        rules = {effect: ["WebFetch(domain:localhost)"], "web": {"allow_private": True}}
        (result,) = team.play(Call("web_fetch", url=url), answer="allow", **rules)
    assert ("domain:localhost" in result, len(site.requests)) == (True, 1)


def test_a_denied_tool_or_agent_is_refused_and_the_tool_is_not_offered(team):
    results = team.play(write("a"), task("explore"), deny=["Edit", "Agent(Explore)"])
    assert [text.startswith("Error: The rule") for text in results] == [True, True]
    assert {"edit", "write_file"}.isdisjoint(team.model.requests[0].tools)


def test_an_allowed_path_does_not_follow_a_link_out_of_itself(team):
    team.put("src/keep", "")
    (team.repo / "src/out").symlink_to("..")
    team.play(write("src/a"), write("src/out/b"), write("src/.envrc"), mode="default", allow=["Edit(src/**)"])
    assert team.has("src/a", "b", "src/.envrc") == ["src/a"]


def test_rules_hold_in_a_private_copy_and_at_its_landing(team):
    team.put("src/keep", "")
    commit(team.repo)
    options = {"worktree_lanes": True, "deny": ["Edit(/src/no)"], "ask": ["Edit(/src/maybe)"]}
    team.play(task(mode="worktree"), lane=[[write("src/no"), write("src/maybe")]], answer="allow", **options)
    assert (len(team.asked), team.has("src/no", "src/maybe")) == (1, ["src/maybe"])


def test_an_exact_approval_is_for_that_command_in_that_folder_until_forgotten(team):
    team.put("sub/x", "")
    team.play(shell("touch a"), mode="default", answer="allow_exact")
    team.play(shell("touch a"), shell("touch a b"), shell("touch a", directory="sub"), mode="default")
    assert team.asked == ["touch a b", "touch a (in sub)"]
    team.prompt("/permissions forget all")
    team.prompt()
    assert len(team.asked) == 3


def test_only_a_command_can_be_approved_exactly(team):
    team.play(write("a"), mode="default", answer="allow_exact")
    assert ("allow_exact" in team.of(anvil.PermissionRequested)[0].options, team.has("a")) == (False, [])


def test_files_that_run_code_always_ask(team):
    team.put("dotfiles/zshrc", "")
    (team.repo / ".zshrc").symlink_to("dotfiles/zshrc")
    names = [".mcp.json", "a/.envrc", ".VSCode/tasks.json", ".husky/x", ".bashrc", ".ssh/authorized_keys"]
    names += ["lefthook.yml", "sub/HEAD", "dotfiles/zshrc"]
    team.play(*map(write, names), write(".vscode/extensions.json"), write("head"), mode="acceptEdits")
    assert team.asked == [f"Write {name}" for name in names]
