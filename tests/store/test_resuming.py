"""``new_session(id=...)`` and ``session.resume()``."""

import pytest

import anvil
from tests.store.stored import assert_well_formed, database
from tests.support.model_server import HOLD, Refusal, calls, delta, says
from tests.support.scripts import in_turn, shell, task, write
from tests.support.waiting import eventually

SCHEMA = {"type": "object", "required": ["n"]}


@pytest.fixture
def runtime(model):
    with anvil.Runtime(store=True, no_bifrost=True, permission_mode="bypassPermissions") as running:
        yield running


@pytest.mark.parametrize("name", ["job-1", "../../escape", "/etc/x", "a\0b", "世界" * 400, "."])
def test_any_text_is_an_id_and_none_is_a_path(runtime, repo, home, name):
    with runtime.new_session(repo, id=name) as session:
        session.run("go")
    assert [info.id for info in runtime.list_sessions()] == [name]
    assert len(list(database().with_name("journals").iterdir())) == 1
    assert runtime.load_session(name).resume().result().text == "done"
    runtime.delete_session(name)
    assert (runtime.list_sessions(), list(database().with_name("journals").iterdir())) == ([], [])
    assert {path.name for path in home.iterdir()} == {".gitconfig", "anvil"}


def test_an_id_that_exists_or_is_no_text_is_refused(runtime, repo):
    runtime.new_session(repo, id="open")
    runtime.new_session(repo, id="closed").close()
    for name in ("open", "closed", "", 7, "\ud800", "x" * 1001):
        with pytest.raises(anvil.UsageError):
            runtime.new_session(repo, id=name)
    assert len(runtime.list_sessions()) == 2


def test_there_is_nothing_to_resume_before_the_first_prompt(runtime, repo):
    session = runtime.new_session(repo)
    session.run("/usage")
    with pytest.raises(anvil.UsageError, match="no prompt"):
        session.resume()


@pytest.mark.parametrize("earlier", [[], ["one"]])
def test_a_prompt_that_failed_before_it_began_is_sent_anew(runtime, model, repo, earlier):
    session = runtime.new_session(repo)
    for prompt in earlier:
        session.run(prompt)
    working, session.model = session.model, "anthropic::keyless"
    with pytest.raises(anvil.PromptError, match="ANTHROPIC_API_KEY"):
        session.run("two")
    session.model = working
    session.run("/usage")
    for _ in range(2):
        assert session.resume().result().stop_reason == "end_turn"
    assert [request.said_by("user") for request in model.requests[len(earlier) :]] == [[*earlier, "two"]]


def test_a_resumed_command_keeps_its_rules(runtime, model, repo):
    (repo / ".claude/commands").mkdir(parents=True)
    (repo / ".claude/commands/look.md").write_text("---\ndisallowed-tools: Write\n---\nLook.")
    replies = iter([Refusal(400, "no"), calls(write("x")), says("done")])
    model.script = lambda request: next(replies)
    with runtime.new_session(repo) as session, pytest.raises(anvil.PromptError):
        session.run("/look")
    result = runtime.load_session(session.id).resume().result()
    assert ([each.tool for each in result.denied], (repo / "x").exists()) == (["write_file"], False)


def test_a_killed_prompt_goes_on_and_repeats_no_call(launch, runtime, model, repo):
    first = launch("--permission-mode", "bypassPermissions")
    step = calls(shell("echo once >> log"), shell(f"kill -9 {first.process.pid}"), write("never"))
    model.script = in_turn(step, says("FINISHED"))
    first.begin("THE JOB")
    eventually(first.process.poll)
    session = runtime.load_session(first.session)
    session.run("/usage")  # A command does not end it.
    result = session.resume().result()
    assert (result.text, result.usage.input_tokens) == ("FINISHED", 2000)
    assert ((repo / "log").read_text(), (repo / "never").exists()) == ("once\n", False)
    assert model.requests[-1].said_by("user") == ["THE JOB"]
    assert_well_formed(model.requests[-1])


def test_a_finished_prompt_gives_its_stored_result_and_asks_nobody(runtime, model, repo):
    model.script = in_turn(calls(task(0), task(1, "nobody")), says('{"n": 1}'))
    with runtime.new_session(repo) as session:
        result, asked = session.run("go", response_schema=SCHEMA), len(model.requests)
        assert session.resume().result() == result
    assert runtime.load_session(session.id).resume().result() == result
    assert (len(model.requests), len(result.lanes)) == (asked, 2)


@pytest.mark.parametrize("reload", [False, True])
def test_a_cancelled_prompt_goes_on_without_its_half_reply_and_with_its_schema(runtime, model, repo, reload):
    model.script = lambda request: [delta(content="HALF"), HOLD]
    session = runtime.new_session(repo)
    reply = session.prompt("go", response_schema=SCHEMA)
    next(event for event in reply if isinstance(event, anvil.TextDelta))
    session.cancel()
    if reload:
        session.close()
        session = runtime.load_session(session.id)
    model.script = lambda request: says('{"n": 1}')
    assert session.resume().result().structured_output.validated_output == {"n": 1}
    assert [message["role"] for message in model.requests[-1].body["messages"]] == ["system", "user"]


def test_a_prompt_that_failed_goes_on_within_what_is_left_of_its_turns(model, repo):
    model.script = in_turn(calls(write("a")), Refusal(400, "Down."))
    with anvil.Runtime(no_bifrost=True, max_turns=2) as runtime:
        session = runtime.new_session(repo)
        with pytest.raises(anvil.PromptError):
            session.run("go")
        model.script = lambda request: calls(("glob", {"pattern": "*"}))
        assert (session.resume().result().stop_reason, len(model.requests)) == ("max_turn_requests", 3)
