"""What a model is told: how to work, where it is, and what its tools are."""

import os
import shutil
import subprocess
import time

import pytest

import anvil
from anvil.sessions import prompt_preparer
from tests.support.model_server import Refusal, calls, says
from tests.support.scripts import in_turn, lane_of, read, shell, task, write

SMALL = "openai::Qwen3-0.6B"


def git(repo, *arguments):
    subprocess.run(["git", *arguments], cwd=repo, check=True, capture_output=True)


@pytest.fixture
def system(open_session, model):
    """The system prompt of a new session."""

    def ask(*name, **options):
        open_session(*name, **options).run("go")
        return model.requests[-1].said_by("system")[0]

    return ask


def test_the_model_is_told_the_date_the_system_and_the_state_of_git(system, repo):
    git(repo, "checkout", "-b", "topic")
    before = time.strftime("%Y-%m-%d")
    told = system()
    assert before in told or time.strftime("%Y-%m-%d") in told
    assert all(fact in told for fact in (os.uname().machine, "Shell: bash", "Git: branch topic, clean"))
    (repo / "secret-name.txt").touch()
    assert "branch topic, dirty" in (told := system())
    assert "secret-name" not in told
    git(repo, "commit", "--allow-empty", "-m", "First")
    git(repo, "checkout", "--detach")
    assert "detached HEAD, dirty" in system()


def test_a_folder_without_a_sound_repository_still_gets_its_answer(system, repo):
    (repo / ".git/index").write_text("damaged")
    assert "Git: branch main\n" in system()
    (repo / ".git/HEAD").write_text("damaged")
    assert "Git: unknown" in system()
    shutil.rmtree(repo / ".git")
    assert "Git: not a repository" in system()


def test_a_git_status_that_never_ends_is_not_waited_for(system, repo):
    os.mkfifo(repo / ".git/index")
    assert "Git: branch main\n" in system()


def test_the_repository_cannot_make_that_look_run_a_program(system, repo, tmp_path):
    git(repo, "config", "core.fsmonitor", f"touch {tmp_path}/ran; false")
    (repo / "a").touch()
    assert "dirty" in system()
    assert not (tmp_path / "ran").exists()


def test_it_is_taken_once_a_session_and_anew_when_loaded_on_a_later_day(model, repo, monkeypatch):
    model.script = in_turn(calls(write("x"), task(0)))
    with anvil.Runtime(store=True, no_bifrost=True, permission_mode="acceptEdits") as runtime:
        with runtime.new_session(repo) as session:
            session.run("first")
            session.run("second")
        with runtime.load_session(session.id) as loaded:
            loaded.run("third")
        assert all("main, clean" in request.said_by("system")[0] for request in model.requests)
        monkeypatch.setattr(prompt_preparer, "today", lambda: "2999-01-01")
        runtime.load_session(session.id).run("fourth")
    assert "main, dirty" in model.requests[-1].said_by("system")[0]


def test_each_family_has_its_own_prompt_and_the_first_request_is_bounded(system, model):
    options = {"sandbox": True, "worktree_lanes": True, "lane_controls": True, "no_bifrost": False}
    names = ("claude-sonnet-5-6", "gpt-4o", "gemini-flash-latest", "test")
    prompts = {system(f"openai::{name}", **options) for name in names}
    assert len(prompts) == len(names)
    assert all("# Before you end" in prompt and "# Delegating" in prompt for prompt in prompts)
    assert ["apply_patch" in request.text for request in model.requests] == [False, True, False, False]
    assert max(len(request.raw) for request in model.requests) <= 12_000


def test_a_model_without_agents_is_not_told_to_delegate(system):
    assert "# Delegating" not in system(no_bundled_agents=True)


def test_a_very_small_model_and_its_lanes_see_few_arguments_but_may_use_all(open_session, model, repo):
    (repo / "a").write_text("one\ntwo\n")
    model.script = in_turn(calls(("read_file", {"file_path": "a", "offset": 1}), task(0)))
    open_session(SMALL, sandbox=True, no_bifrost=False).run("go")
    root, lane, last = model.requests
    assert lane_of(lane) == "0"
    assert len(root.raw) < 4000
    assert len(lane.said_by("system")[0]) < 400
    assert list(root.tools["run_shell_command"]["parameters"]["properties"]) == ["command"]
    assert list(lane.tools["read_file"]["parameters"]["properties"]) == ["file_path"]
    assert last.results[0].startswith("two")


def test_a_very_small_model_is_given_the_instructions_of_a_users_agent(open_session, model):
    model.script = in_turn(calls(task(0, "mine")))
    open_session(SMALL, agents=[anvil.Agent("mine", "Mine.", "MY RULES")]).run("go")
    assert model.requests[1].said_by("system")[0].startswith("MY RULES")


def test_only_a_very_small_model_is_made_to_read_before_it_edits(open_session, model, repo):
    edit = "edit", {"file_path": "a", "old_string": "old", "new_string": "new"}
    model.script = in_turn(calls(edit, shell("touch too-early")), calls(edit))
    (repo / "a").write_text("old")
    open_session(SMALL).run("go")
    assert model.requests[1].results == ["old"]
    assert ((repo / "a").read_text(), (repo / "too-early").exists()) == ("new", False)
    (repo / "a").write_text("old")
    open_session(max_turns=1).run("go")
    assert (repo / "a").read_text() == "new"


@pytest.fixture
def skilled(repo, model):
    """Activates a skill, makes two plans, and then reads until its history has been summarized twice."""

    def script(body):
        (folder := repo / ".claude/skills/release").mkdir(parents=True)
        (folder / "SKILL.md").write_text(f"---\ndescription: Releases.\n---\n{body}")
        (repo / "long").write_text("word " * 1000)
        plans = [("update_plan", {"plan": [{"step": step, "status": "pending"}]}) for step in ("OLD", "SIGN")]
        full = Refusal(400, {"error": {"message": "too long", "code": "context_length_exceeded"}})
        reading = [calls(read("long")), calls(read("./long")), full]
        todo = [calls(("activate_skill", {"name": "release"}), *plans), *reading, *reading]
        model.script = lambda r: (
            says("SUMMARY") if "Summarize" in r.text else todo.pop(0) if todo else says("done")
        )

    return script


def test_a_skill_and_the_latest_plan_outlast_summaries_and_a_load(model, repo, skilled):
    skilled("NEVER PUSH")
    with anvil.Runtime(store=True, no_bifrost=True) as runtime:
        with runtime.new_session(repo) as session:
            session.run("go")
            after_two = model.requests[-1].text
            session.run("/compact")
        runtime.load_session(session.id).run("more")
    assert sum("Summarize" in request.text for request in model.requests) == 3
    for text in after_two, model.requests[-1].text:
        assert [text.count(words) for words in ("SUMMARY", "NEVER PUSH", "SIGN", "OLD")] == [1, 1, 1, 0]


def test_a_skill_too_large_to_carry_is_pointed_to(open_session, model, skilled):
    skilled("NEVER PUSH. " * 3000)
    assert open_session().run("go").text == "done"
    assert "NEVER PUSH" not in model.requests[-1].text
    assert "release/SKILL.md" in model.requests[-1].text
