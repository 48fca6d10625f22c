"""Turns a command file into a prompt. Its commands and files are calls, which pass the gate as any other."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping

from anvil.catalog.definitions import CommandFile
from anvil.catalog.template import Shell, Template
from anvil.core.results import storable
from anvil.core.tool import Arguments
from anvil.core.values import Hint, Outcome, Resource
from anvil.engine.prompt_config import CallFirst, DirectAnswer, Prepared, PromptConfig
from anvil.workspace.workspace import Workspace

MAX_CALLS = 50
COMMAND_MILLISECONDS = 120_000


class CommandExpansion:
    """One use of a command file. ``finish`` takes what the model is to be told, once every call has run."""

    def __init__(
        self,
        command: CommandFile,
        arguments: str,
        variables: Mapping[str, str],
        workspace: Workspace,
        config: PromptConfig,
        finish: Callable[[Hint], Prepared],
    ) -> None:
        declares = bool(command.hint or command.names)
        template = Template(
            arguments, variables, command.names, numbers_in_prose=True, numbers_in_code=declares
        )
        self._name = command.name
        self._config = config
        self._finish = finish
        self._pieces = template.pieces(command.body)
        if arguments and not template.used_arguments:
            self._pieces.append(f"\n\nARGUMENTS: {arguments}")
        named = (_file_named(mention, workspace) for mention in template.mentions)
        self._files = list(dict.fromkeys(filter(None, named)))

    def start(self) -> Prepared:
        if sum(isinstance(piece, Shell) for piece in self._pieces) + len(self._files) > MAX_CALLS:
            return self._refusal(f"It has more than {MAX_CALLS} commands and files.")
        return self._next()

    def _next(self) -> Prepared:
        for index, piece in enumerate(self._pieces):
            if isinstance(piece, Shell):
                arguments = {"command": storable(piece.command), "timeout": COMMAND_MILLISECONDS}
                return self._call("run_shell_command", arguments, functools.partial(self._take_output, index))
        if self._files:
            return self._call("read_file", {"file_path": storable(self._files[0])}, self._take_file)
        return self._finish(Hint(storable("".join(map(str, self._pieces)))))

    def _call(self, tool: str, arguments: Arguments, then: Callable[[Outcome], Prepared]) -> CallFirst:
        return CallFirst(self._config, f"command-{os.urandom(6).hex()}", tool, arguments, then)

    def _take_output(self, index: int, outcome: Outcome) -> Prepared:
        """The model can make use of a failure, but a refusal is the user's or the team's last word."""
        if outcome.denied:
            return self._refusal(f"It needs `{outcome.denied[0].title}`, which was not allowed.")
        self._pieces[index] = outcome.labelled_text.rstrip("\n")
        return self._next()

    def _take_file(self, outcome: Outcome) -> Prepared:
        self._pieces.append(f"\n\n{Resource(self._files.pop(0), outcome.labelled_text).text}")
        return self._next()

    def _refusal(self, cause: str) -> DirectAnswer:
        return DirectAnswer(f"/{self._name} was not run. {cause}", "refusal")


def _file_named(mention: str, workspace: Workspace) -> str | None:
    """Any other word after an ``@`` is only text."""
    names = (mention, mention.rstrip(".,;:!?)*\"'"))
    return next((name for name in names if "\0" not in name and os.path.isfile(workspace.locate(name))), None)
