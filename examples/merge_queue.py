"""Three lanes change a scratch copy of Anvil, held to its own tests: ``python examples/merge_queue.py``.

The model is a script, so this needs no key. The sandboxes, Git and pytest are real.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import anvil
from anvil.testing import Call, Request, ScriptedModel

CHECK = f"{shlex.quote(sys.executable)} -m pytest -q --tb=no tests/engine/test_schedule*.py"


def adding_a_test(file: str, name: str, claim: str) -> str:
    text = f"from anvil.engine.step_order import {name}\n\n\ndef test_it():\n    assert {claim}\n"
    return f"printf %s {shlex.quote(text)} > tests/engine/test_schedule_{file}.py"


RENAME = "git grep --untracked -lw dispatch_order | xargs sed -i s/dispatch_order/call_order/g"
JOBS = {
    "rename dispatch_order": RENAME,
    "test dispatch_order": adding_a_test("order", "dispatch_order", "dispatch_order([]) == []"),
    "test Schedule": adding_a_test("empty", "Schedule", "Schedule([], 6).finished"),
}


def lane(request: Request) -> Call | str:
    if request.turn == 2:  # Its change has come back, with the output of the check.
        return Call("run_shell_command", command=RENAME)
    return "Done." if request.turn else Call("run_shell_command", command=JOBS[request.prompt])


def copy_of_anvil(folder: Path) -> Path:
    source = Path(__file__).parents[1]
    for name in ("anvil", "actors", "tests"):
        shutil.copytree(source / name, folder / name, symlinks=True)
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(source / name, folder)
    subprocess.run("git init -q && git add -A", shell=True, cwd=folder, check=True)
    return folder


def main() -> None:
    tasks = [
        Call("task", subagent_type="general-purpose", description=job, prompt=job, permission_mode="worktree")
        for job in JOBS
    ]
    model = ScriptedModel([tasks, "Done."], agents={"general-purpose": lane})
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ANVIL_HOME"] = f"{scratch}/home"
        with anvil.Runtime(model=model, sandbox=True, worktree_lanes=True, no_bifrost=True) as runtime:
            folder = copy_of_anvil(Path(scratch, "anvil"))
            reply = runtime.new_session(folder, permission_mode="acceptEdits", check=CHECK).prompt("Go.")
            jobs = {}
            for event in reply:
                match event:
                    case anvil.LaneStarted():
                        jobs[event.call_id] = event.description
                    case anvil.ChangeSentBack():
                        print(f"{'returned':<10}{jobs[event.call_id]}: {event.reason}")
                    case anvil.CallFinished(change=change) if change:
                        print(f"{change.status:<10}{jobs[event.call_id]}")
            result = reply.result()
    print(f"The check {result.check.status if result.check else 'did not run'}.")


if __name__ == "__main__":
    main()
