"""Turns a command file into a prompt. Its commands and files are calls, which pass the gate as any other."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Mapping

from anvil.catalog.definitions import CommandFile
from anvil.catalog.template import Shell, Template
from anvil.core.results import storable
from anvil.core.values import Hint, Outcome, Resource
from anvil.engine.prompt_config import CallFirst, DirectAnswer, Prepared, PromptConfig
from anvil.workspace.workspace import Workspace

MAX_CALLS = 50
TIMEOUT_MS = 120_000


def expand(
    command: CommandFile,
    arguments: str,
    variables: Mapping[str, str],
    workspace: Workspace,
    config: PromptConfig,
    finish: Callable[[Hint], Prepared],
) -> Prepared:
    """Begin one use of a command file. ``finish`` takes what the model is told, once every call has run."""
    declares = bool(command.hint or command.names)
    template = Template(arguments, variables, command.names, numbers_in_prose=True, numbers_in_code=declares)
    pieces = template.pieces(command.body)
    if arguments and not template.used_arguments:
        pieces.append(f"\n\nARGUMENTS: {arguments}")
    files = dict.fromkeys(filter(None, (_file_named(mention, workspace) for mention in template.mentions)))

    def refusal(cause: str) -> DirectAnswer:
        return DirectAnswer(f"/{command.name} was not run. {cause}", "refusal")

    def call(tool: str, **arguments: object) -> CallFirst:
        return CallFirst(config, f"command-{os.urandom(6).hex()}", tool, arguments, expansion.send)

    def calls_then_prompt() -> Generator[Prepared, Outcome, None]:
        for index, piece in enumerate(pieces):
            if isinstance(piece, Shell):
                outcome = yield call("run_shell_command", command=storable(piece.command), timeout=TIMEOUT_MS)
                if outcome.denied:  # The model can use a failure, but a refusal is the last word.
                    yield refusal(f"It needs `{outcome.denied[0].title}`, which was not allowed.")
                    return
                pieces[index] = outcome.labelled_text.rstrip("\n")
        for file in files:
            outcome = yield call("read_file", file_path=storable(file))
            pieces.append(f"\n\n{Resource(file, outcome.labelled_text).text}")
        yield finish(Hint(storable("".join(map(str, pieces)))))

    if sum(isinstance(piece, Shell) for piece in pieces) + len(files) > MAX_CALLS:
        return refusal(f"It has more than {MAX_CALLS} commands and files.")
    expansion = calls_then_prompt()
    return next(expansion)


def _file_named(mention: str, workspace: Workspace) -> str | None:
    """Return the file that a word after an ``@`` names. If there is none, the word is only text."""
    names = (mention, mention.rstrip(".,;:!?)*\"'"))
    return next((name for name in names if "\0" not in name and os.path.isfile(workspace.locate(name))), None)
