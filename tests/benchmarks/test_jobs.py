"""Each judge of the ten jobs tells work that was done from work that was not."""

import pytest

from anvil.testing import Call, ScriptedModel
from benchmarks.jobs.cases import JOBS, LAST_COMMIT
from benchmarks.jobs.trial import MAX_TURNS, attempt, open_runtime


def edit(path, old, new):
    return [Call("edit", file_path=path, old_string=old, new_string=new, replace_all=True), "Done."]


def write(path, content):
    return [Call("write_file", file_path=path, content=content), "Done."]


LANE = Call("task", subagent_type="explore", description="Find", prompt="Find it.")
RIGHT_AND_WRONG = {
    "read-value": (["8417"], ["8080"]),
    "find-value": (["It is 23."], ["It is 20."]),
    "list-files": (["cart.py, names.py, shipping.py, tax.py"], ["cart.py"]),
    "read-history": ([LAST_COMMIT], ["Initial commit"]),
    "create-file": (write("VERSION", "1.4.0\n"), write("VERSION", "1.4")),
    "change-setting": (edit("settings.json", ": 3", ": 5"), edit("settings.json", ": 3", " 5")),
    "fix-bug": (edit("shop/cart.py", "+", "*"), edit("shop/cart.py", "price + quantity", "12")),
    "rename": (
        edit("shop/names.py", "fmt", "format_name"),
        edit("shop/names.py", "def fmt", "def format_name"),
    ),
    "run-command": ([Call("run_shell_command", command="sh build.sh"), "Built."], write("dist/shop.py", "")),
    "two-lanes": ([[LANE, LANE], "8417, Pelican Post"], [LANE, "8417, Pelican Post"]),
}


@pytest.fixture
def play(tmp_path):
    def run(job, script):
        with open_runtime(ScriptedModel(script, agents={"explore": ["Found."]})) as runtime:
            return attempt(runtime, job, tmp_path / "project", timeout=60)

    return run


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
def test_a_judge_passes_right_work_and_fails_wrong_work(play, job):
    right, wrong = RIGHT_AND_WRONG[job.name]
    trial = play(job, right)
    assert (trial.fault, trial.turns) == (None, len(right))
    assert play(job, wrong).fault in ("wrong result", "broke a file")


def test_a_right_answer_fails_if_another_file_was_changed(play):
    script = [Call("write_file", file_path="notes.txt", content=""), "8417"]
    assert play(JOBS[0], script).fault == "changed ['notes.txt']"


def test_a_model_that_never_ends_fails_at_the_turn_limit(play):
    trial = play(JOBS[0], lambda _: ["8417", Call("list_directory", path=".")])
    assert (trial.fault, trial.turns) == ("max_turn_requests", MAX_TURNS)
