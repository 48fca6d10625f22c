import json

import pytest


def install(disk, **records):
    """Each plugin gets one agent of its own name. A dict is a version 1 record, and a list version 2."""
    plugins = {}
    for name, record in records.items():
        folder = {"installPath": str(disk.agent(name, disk.home / name / "agents").parent.parent)}
        listed = isinstance(record, list)
        plugins[f"{name}@shop"] = [folder | each for each in record] if listed else folder | record
    disk.put(disk.home / ".claude/plugins/installed_plugins.json", json.dumps({"plugins": plugins}))


def switch(disk, path, **enabled):
    disk.put(path, json.dumps({"enabledPlugins": {f"{name}@shop": on for name, on in enabled.items()}}))


def test_a_project_install_applies_only_in_its_project(disk):
    here, there = ({"scope": "project", "projectPath": path} for path in (str(disk.repo), f"{disk.repo}2"))
    install(disk, old={}, user=[{"scope": "user"}], here=[there, here], there=[there])
    assert set(disk.paths("pkg")) == {"old", "user", "here"}


def test_later_settings_switch_plugins_unless_project_files_are_ignored(disk):
    install(disk, a={}, b={}, c={}, unlisted={})
    switch(disk, disk.home / ".claude/settings.json", a=False)
    switch(disk, ".claude/settings.json", a=True, b=False, c=False)
    switch(disk, ".claude/settings.local.json", c=True)
    assert set(disk.paths()) == {"a", "c", "unlisted"}
    assert set(disk.paths(no_project_files=True)) == {"b", "c", "unlisted"}


def test_a_broken_plugin_costs_only_itself(disk):
    install(disk, good={}, odd={"installPath": 5}, gone={"installPath": str(disk.outside / "gone")}, torn={})
    disk.put(disk.home / "torn/.claude-plugin/plugin.json", "{")
    disk.put(".claude/settings.json", "[" * 100_000)
    assert set(disk.paths()) == {"good"}
    assert set(disk.problems()) == {"installed_plugins.json", "gone", "plugin.json", "settings.json"}


@pytest.mark.parametrize(
    ("agents", "names", "problems"),
    [
        ("./more", {"b"}, 0),
        (["./c.md", "more/"], {"b", "c"}, 0),
        ([], set(), 0),
        (["../stray.md", "c.md", "missing.md", "\0"], {"c"}, 3),
    ],
)
def test_a_manifest_replaces_the_agents_folder_but_stays_inside(disk, agents, names, problems):
    for name, folder in [("a", "kit/agents"), ("b", "kit/more"), ("c", "kit"), ("stray", ".")]:
        disk.agent(name, folder)
    disk.put("kit/.claude-plugin/plugin.json", json.dumps({"agents": agents}))
    catalog = disk.scan(plugin_dir=(str(disk.repo / "kit"),))
    assert ({found.agent.name for found in catalog.agents}, len(catalog.diagnostics)) == (names, problems)


def test_shadowed_plugin_agents_stay_within_reach(disk):
    one, two = (str(disk.agent("twin", f"{plugin}/agents")) for plugin in ("one", "two"))
    plugin_dir = (str(disk.repo / "one"), str(disk.repo / "two"))
    assert disk.paths(plugin_dir=plugin_dir) == {"one:twin": one, "twin": two}
    mine = str(disk.agent("twin"))
    assert disk.paths(plugin_dir=plugin_dir) == {"one:twin": one, "twin": mine}
    catalog = disk.scan(plugin_dir=plugin_dir)
    assert [catalog.agent(name).path for name in ("one:twin", "two:twin", "twin")] == [one, two, mine]


def test_two_plugins_may_share_a_skill_name(disk):
    for plugin in ("one", "two"):
        disk.skill("ship", f"{plugin}/skills", body=plugin)
    skills = disk.scan(plugin_dir=(str(disk.repo / "one"), str(disk.repo / "two"))).skills
    assert {skill.name: skill.body for skill in skills} == {"one:ship": "one", "ship": "two"}
