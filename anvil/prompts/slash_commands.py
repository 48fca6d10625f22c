"""Slash commands. A prompt that starts with an unknown ``/word``, such as a path, is an ordinary prompt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from anvil.catalog.definitions import CommandFile
from anvil.catalog.discovery import Catalog
from anvil.core.events import Command
from anvil.core.prompt import first_text
from anvil.core.values import Part, Usage
from anvil.engine.prompt_config import SessionState
from anvil.permissions.remembered import SessionPermissions

BUILT_IN = (
    Command("agents", "List the agents in force, and the files that were skipped"),
    Command("compact", "Replace the history with a summary", "what to keep"),
    Command("undo", "Take back the last prompt, and what it changed in the workspace", "all"),
    Command("redo", "Take back the last undo"),
    Command("diff", "Show what the last prompt, or the whole session, changed in the workspace", "all"),
    Command("usage", "Show the tokens that this session has used, and their cost"),
    Command("permissions", "List approvals, or forget them", "forget NUMBER | forget all"),
)


def available(catalog: Catalog) -> tuple[Command, ...]:
    taken = {command.name for command in BUILT_IN}
    skills = (skill for skill in catalog.skills if skill.user_may_use and skill.name.casefold() not in taken)
    return (
        *BUILT_IN,
        *(Command(skill.name, skill.description, "arguments") for skill in skills),
        *(Command(file.name, file.description, file.hint or "arguments") for file in usable_files(catalog)),
    )


def usable_files(catalog: Catalog) -> list[CommandFile]:
    """Return the command files whose names no built-in command or skill has."""
    names = [*(command.name for command in BUILT_IN), *(skill.name for skill in catalog.skills)]
    taken = set(map(str.casefold, names)) if catalog.commands else set()
    return [file for file in catalog.commands if file.name.casefold() not in taken]


def aliases(catalog: Catalog) -> dict[str, str]:
    """Map ``plugin:name`` to a plugin's skill, and the last part of a command's name to it, if unique."""
    bare = Counter(file.name.rpartition(":")[2] for file in catalog.commands)
    short = {file.name.rpartition(":")[2]: file.name for file in usable_files(catalog)}
    of_skills = {
        f"{skill.owner.plugin}:{skill.name}": skill.name
        for skill in catalog.skills
        if skill.owner.plugin and skill.user_may_use
    }
    return {name: full for name, full in short.items() if bare[name] == 1} | of_skills


def parse(parts: Sequence[Part], catalog: Catalog) -> tuple[str, str]:
    """The command that a prompt invokes and its arguments, or two empty texts."""
    text = first_text(parts)
    if text.startswith("/"):
        names = [(command.name, command.name) for command in available(catalog)]
        for name, meant in sorted([*names, *aliases(catalog).items()], key=lambda pair: -len(pair[0])):
            typed, rest = text[1 : len(name) + 1], text[len(name) + 1 :]
            if typed.casefold() == name.casefold() and not rest[:1].strip():
                return meant, rest.strip()
    return "", ""


def agents(catalog: Catalog) -> str:
    lines = [
        f"- **{found.agent.name}** ({found.source}): {' '.join(found.agent.description.split()):.200}"
        for found in catalog.agents
    ] or ["No agents are defined."]
    problems = [f"- {problem}" for problem in catalog.diagnostics]
    return "\n".join([*lines, *(["", "Problems:", *problems] if problems else [])])


def usage(state: SessionState) -> str:
    used = state.usage
    cost = f"${used.cost_usd or 0:.4f}"
    if used.cost_usd is None and used != Usage():
        cost = "unknown, since a model has no entry under `prices` in the config"
    return (
        f"Input tokens: {used.input_tokens} ({used.cached_tokens} cached). "
        f"Output tokens: {used.output_tokens}. Cost: {cost}. Lanes are included.\n\n"
        f"The history now takes about {state.context_tokens} tokens."
    )


def permissions(approvals: SessionPermissions, arguments: str) -> str:
    listed = {str(number): rule for number, rule in enumerate(approvals.answered, 1)}
    verb, _, which = " ".join(arguments.split()).partition(" ")
    report = []
    if verb.lower() == "forget":
        chosen = [rule for n, rule in listed.items() if which.lower() in (n, "all") or which == rule.value]
        for rule in chosen:
            approvals.forget(rule)
        report = [f"Forgot {rule}." for rule in chosen] or ["Nothing was forgotten."]
    if numbered := "\n".join(f"{number}. {rule}" for number, rule in enumerate(approvals.answered, 1)):
        advice = "Use `/permissions forget NUMBER`, or `/permissions forget all`."
        report += ["Always allowed:", numbered, advice]
    else:
        report.append("No approvals are remembered for this workspace.")
    if rules := [f"- {rule.effect} `{rule.text}` ({rule.origin.name})" for rule in approvals.rules.written]:
        report += ["Rules:", "\n".join(rules)]
    return "\n\n".join(report)
