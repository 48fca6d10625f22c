"""What 200 rules add to a call: in the policy alone, and in a whole step through ACP."""

from __future__ import annotations

import argparse
import json
import statistics
import time

from anvil.catalog.tool_names import KnownTool
from anvil.core.tool import RULE_EFFECTS, Access, Intent, Label, RuleEffect
from anvil.permissions.policy import PermissionCheck, Policy, Verdict
from anvil.permissions.rules import Origin
from anvil.permissions.written_rules import parse_rules
from anvil.sessions.team import rules_for
from anvil.tools.registry import BUILT_IN
from anvil.workspace.workspace import DiskView, Workspace
from benchmarks.rig import command
from benchmarks.rig.bench import Bench
from benchmarks.rig.client import BenchmarkError
from benchmarks.rig.report import Report
from benchmarks.tools import step_times

FORMS = (
    "Read(secrets-{}/**)",
    "Read(**/*.key{})",
    "Edit(/generated/part-{}/*.py)",
    "Edit(lock-{}.json)",
    "Bash(tool{}:*)",
    "Bash(git alias{} *)",
    "Bash(npm run task{} --*)",
    "WebFetch(domain:*.host{}.example)",
)


def many_rules() -> dict[RuleEffect, list[str]]:
    """None covers a call that is timed, so each call is tested against all."""
    rules = [FORMS[number % len(FORMS)].format(number) for number in range(200)]
    return {effect: rules[start::3] for start, effect in enumerate(RULE_EFFECTS)}


def checks(folder: str) -> dict[str, PermissionCheck]:
    def shell(text: str) -> PermissionCheck:
        return PermissionCheck("1", "run_shell_command", Access.COMMAND, Intent(text, (folder,)))

    file = Intent(paths=(f"{folder}/src/package/module/file.py",))
    return {
        "a read": PermissionCheck("1", "read_file", Access.READ, file),
        "an edit": PermissionCheck("1", "edit", Access.EDIT, file),
        "a fetch": PermissionCheck("1", "web_fetch", Access.READ, Intent(url="https://docs.example/a")),
        "a lane": PermissionCheck("1", "task", Access.READ, Intent(agent="explore")),
        "a plain command": shell("git log --oneline -5"),
        "a command that names a file": shell("cat src/package/file.py"),
        "a chain of three": shell("git status && npm test 2>&1 | tail"),
    }


def microseconds(policy: Policy, check: PermissionCheck, calls: int) -> float:
    """Classing the call for its step, and judging it."""
    label, times = Label("", locations=check.intent.paths), []
    for _ in range(calls + 1):
        started = time.perf_counter()
        policy.rules.may_ask(check.tool, label, {"command": check.intent.command, "url": check.intent.url})
        verdict = policy.judge(check)
        times.append(time.perf_counter() - started)
        if verdict != Verdict():
            raise BenchmarkError(f"{check} was not simply allowed.")
    return statistics.median(times[1:]) * 1e6


async def measure(bench: Bench, options: argparse.Namespace, report: Report) -> None:
    workspace, texts = Workspace(bench.workspace, environ={}), many_rules()
    origin = Origin("settings.json", str(workspace.cwd))
    written = [
        rule for effect in texts for text in texts[effect] for rule in parse_rules(effect, text, origin)
    ]
    rules, _ = rules_for(written, [KnownTool(name) for name in BUILT_IN], workspace)
    bare, ruled = Policy("bypassPermissions"), Policy("bypassPermissions", (), rules, DiskView(workspace))
    for name, check in checks(str(workspace.cwd)).items():
        without, added = (microseconds(policy, check, options.calls) for policy in (bare, ruled))
        report.add("The policy", call=name, no_rules_us=without, added_by_200_us=added - without)

    (settings := bench.workspace / ".claude/settings.json").parent.mkdir()
    hook = {"PreToolUse": [{"hooks": [{"type": "command", "command": "true"}]}]}
    contents = {"no files": None, "200 rules": {"permissions": texts}, "a hook on each call": {"hooks": hook}}
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in contents}
    for _ in range(options.runs):  # By turns, so that a busy moment hits all.
        for name, content in contents.items():
            settings.unlink(missing_ok=True)
            if content:
                settings.write_text(json.dumps(content))
            runs[name].append(await step_times(bench, [*bench.anvil, "--trust"], options.steps))
    for name, each in runs.items():
        read, write = (statistics.median(run[step] for run in each) for step in ("one read", "one write"))
        report.add("A step", files=name, one_read_ms=read, one_write_ms=write)


def main() -> None:
    parser = command.new_parser(__doc__)
    parser.add_argument("--calls", type=command.positive, default=2000, help="judged for each figure")
    parser.add_argument("--steps", type=command.positive, default=100, help="in each run")
    parser.add_argument("--runs", type=command.positive, default=3)
    command.run(measure, parser.parse_args())


if __name__ == "__main__":
    main()
