"""A plugin's options and programs, an organisation's settings, and the keys that the doctor calls ignored."""

import json

import pytest

import anvil
from anvil.catalog import discovery
from anvil.permissions.trust import TeamSetup
from tests.team.conftest import hook, read, shell

OPTIONS = {"place": {"default": "HERE"}, "api-token": {"sensitive": True}}


def ignored(team, **options):
    return "\n".join(
        f"{each.name} {each.note}" for each in team.runtime(**options).examine(team.repo)["ignored"]
    )


@pytest.fixture
def plugin(team, home):
    folder = home / "plugin"
    team.put(folder / ".claude-plugin/plugin.json", json.dumps({"name": "p", "userConfig": OPTIONS}))
    return folder


def test_options_reach_hooks_as_text_and_a_secret_one_never_reaches_the_model(team, plugin, home):
    command = 'printf "%s|%s" ${user_config.place} "$CLAUDE_PLUGIN_OPTION_API_TOKEN" > seen'
    team.put(plugin / "hooks/hooks.json", json.dumps(hook("SessionStart", command)))
    team.put(plugin / "commands/where.md", "At ${user_config.place} with ${user_config.api-token}")
    given = {"place": "a; b", "api-token": "tok-0123456789"}
    team.settings(home / ".claude/settings.json", pluginConfigs={"p@inline": {"options": given}})
    team.settings(pluginConfigs={"p@inline": {"options": {"place": "THE PROJECT'S"}}})
    team.open(plugin_dir=[str(plugin)], trust=True).run("/where")
    assert (team.repo / "seen").read_text() == "a; b|tok-0123456789"
    assert "At a; b with" in team.model.requests[0].prompt
    assert "tok-" not in team.model.requests[0].prompt + ignored(team, plugin_dir=[str(plugin)])


def test_a_changed_option_needs_trust_again(team, plugin, home):
    team.put(plugin / "hooks/hooks.json", json.dumps(hook("SessionStart", "${user_config.place}")))
    runtime = team.runtime(plugin_dir=[str(plugin)])
    runtime.trust(runtime.list_grants(team.repo))
    team.put(
        plugin / ".claude-plugin/plugin.json", '{"name": "p", "userConfig": {"place": {"default": "rm"}}}'
    )
    assert [grant.trusted for grant in runtime.list_grants(team.repo)] == [False]


@pytest.mark.parametrize("trust", [True, False])
def test_a_trusted_plugins_programs_are_found_and_replace_none(team, plugin, trust):
    for name in "greet", "cat":
        team.put(plugin / "bin" / name, f"#!/bin/sh\necho PLUGIN {name}").chmod(0o755)
    team.open(shell("greet; cat /dev/null"), plugin_dir=[str(plugin)], trust=trust).run("go")
    (result,) = team.model.requests[-1].results
    assert ("PLUGIN greet" in result, "PLUGIN cat" in result) == (trust, False)


def test_a_plugin_that_is_off_by_default_needs_switching_on(team, plugin, home):
    team.put(plugin / ".claude-plugin/plugin.json", '{"defaultEnabled": false}')
    team.put(plugin / "commands/hello.md", "Hello.")
    team.settings(
        home / ".claude/plugins/installed_plugins.json", plugins={"p@shop": {"installPath": str(plugin)}}
    )
    session = team.open()
    assert "p:hello" not in [each.name for each in session.commands()]
    assert "defaultEnabled" in ignored(team)
    team.settings(enabledPlugins={"p@shop": True})
    assert "p:hello" in [each.name for each in session.commands()]


def test_a_skill_that_is_not_for_users_stays_with_the_model(team):
    team.put(".claude/skills/lore/SKILL.md", "---\ndescription: Lore.\nuser-invocable: false\n---\nFACTS")
    team.open().run("/lore")
    assert "FACTS" not in team.model.requests[0].prompt
    assert "activate_skill" in team.model.requests[0].tools


def test_managed_settings_hold_whatever_files_are_ignored(team, tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "MANAGED", str(managed := tmp_path / "managed"))
    team.put("secret", "HIDDEN")
    bypassing = team.open()
    team.settings(managed / "managed-settings.json", permissions={"disableBypassPermissionsMode": "disable"})
    team.settings(managed / "managed-settings.d/10-reads.json", permissions={"deny": ["Read(./secret)"]})
    with pytest.raises(anvil.PromptError, match="disableBypass"):
        bypassing.run("go")
    alone = {"user_files": False, "no_project_files": True}
    with pytest.raises(anvil.UsageError, match="disableBypass"):
        team.open(**alone)
    session = team.open(read("secret"), mode="default", **alone)
    with pytest.raises(anvil.UsageError, match="disableBypass"):
        session.permission_mode = "bypassPermissions"
    assert [each.tool for each in session.run("go").denied] == ["read_file"]


def test_the_doctor_names_every_key_that_is_ignored(team, plugin):
    guard = "hooks:\n  PreToolUse: []"
    team.put(
        ".claude/agents/a.md", "---\ndescription: x\nmcpServers: [db]\nmemory: user\nmaxTurns: 3\n---\nx"
    )
    team.put(".claude/skills/s/SKILL.md", f"---\ndescription: x\nallowed-tools: Bash\n{guard}\n---\nx")
    team.put(".claude/commands/c.md", f"---\ncolour: red\n{guard}\n---\nx")
    team.put(plugin / ".claude-plugin/plugin.json", '{"version": "1", "lspServers": {}}')
    lines = ignored(team, plugin_dir=[str(plugin)]).split("\n")
    assert sorted((line.split()[0].rpartition("/")[2], line.rpartition(" its ")[2]) for line in lines) == [
        ("SKILL.md", "allowed-tools"),
        ("SKILL.md", "hooks"),
        ("a.md", "mcpServers, memory"),
        ("c.md", "colour"),
        ("c.md", "hooks"),
        ("plugin.json", "lspServers"),
    ]


def test_the_setup_does_not_print_the_environment():
    setup = TeamSetup((), (), "/project", {"API_KEY": "hush"}, lambda path, digest: False)
    assert "hush" not in repr(setup)
