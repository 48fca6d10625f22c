import pytest

import anvil
from anvil.testing import Call, ScriptedModel


@pytest.fixture
def skill(repo):
    def define(name, front=""):
        folder = repo / ".claude/skills" / name
        folder.mkdir(parents=True)
        (folder / "SKILL.md").write_text(
            f"---\ndescription: About {name}.\n{front}---\nSteps for $ARGUMENTS."
        )

    return define


def test_built_in_commands_need_no_model_and_stay_out_of_the_history(open_session, model, repo):
    (repo / ".claude/agents").mkdir(parents=True)
    (repo / ".claude/agents/broken.md").write_text("no front matter")
    session = open_session()
    agents = session.run(" /Agents").text
    assert "bug-hunter" in agents
    assert "broken.md" in agents
    session.run("a question")
    assert "Input tokens: 1000 (0 cached). Output tokens: 5." in session.run("/usage").text
    session.run("/usr/bin/thing is broken")
    assert model.requests[-1].said_by("user") == ["a question", "/usr/bin/thing is broken"]


def test_a_skill_is_a_command_and_a_built_in_wins_a_clash(open_session, skill):
    skill("release", "disable-model-invocation: true\n")
    skill("usage", "disable-model-invocation: true\n")
    model = ScriptedModel([Call("read_file", file_path=".claude/skills/release/SKILL.md"), "ok"])
    session = open_session(model)
    assert [command.name for command in session.commands()] == [
        "agents",
        "compact",
        "undo",
        "redo",
        "diff",
        "usage",
        "permissions",
        "release",
    ]
    assert session.run("/usage").text.startswith("Input tokens")
    (started,) = [event for event in session.prompt("/release 2.0") if isinstance(event, anvil.PromptStarted)]
    assert started.content == ("/release 2.0",)
    assert "Steps for 2.0." in model.requests[0].prompt
    assert "activate_skill" not in model.requests[0].tools


@pytest.mark.parametrize(
    ("prompt", "script", "readable"),
    [
        ("/release", ["ok"], True),
        ("go", [Call("activate_skill", name="release"), "ok"], True),
        ("go", ["ok"], False),
    ],
)
def test_an_activated_skills_folder_is_readable_after_a_load(repo, home, prompt, script, readable):
    (file := home / ".claude/skills/release/SKILL.md").parent.mkdir(parents=True)
    file.write_text("---\ndescription: Releases.\n---\nTHE STEPS")
    reader = ScriptedModel([Call("read_file", file_path=str(file)), "ok"])
    with anvil.Runtime(store=True, no_bifrost=True) as runtime:
        with runtime.new_session(repo, model=ScriptedModel(script)) as session:
            session.run(prompt)
        runtime.load_session(session.id, model=reader).run("go on")
    assert ("THE STEPS" in reader.requests[-1].results[0]) == readable


def test_commands_are_announced_at_the_first_prompt_and_when_they_change(open_session, skill):
    session = open_session(ScriptedModel(lambda request: "ok"))

    def announced():
        return [len(e.commands) for e in session.prompt("go") if isinstance(e, anvil.CommandsUpdated)]

    assert (announced(), announced()) == ([7], [])
    skill("release")
    assert announced() == [8]
