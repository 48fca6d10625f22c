"""From the calls that a model wrote to the calls of a step: mended, classified, and in dispatch order."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.events import CallQueued
from anvil.core.model import legal_name
from anvil.core.records import Replied
from anvil.core.results import listed, storable
from anvil.core.tool import Access, Arguments, Label, Tool
from anvil.core.values import Card, ModelReply, ToolCall, Value
from anvil.engine.mending import mend, tool_name
from anvil.engine.prompt_config import CallFirst, CallHooks, PromptConfig
from anvil.engine.step_order import dispatch_order
from anvil.engine.tool_index import ToolIndex
from anvil.engine.transcript import Transcript
from anvil.permissions.policy import Advice


class Call(Value, frozen=True):
    """One call of a step. A ``problem`` keeps it from running, and is all that one without a ``tool`` has."""

    card: Card
    arguments: Arguments
    access: Access
    tool: Tool | None = None
    hooks: CallHooks | None = None
    problem: str | None = None
    may_ask: bool = False  # An ask rule matches it.
    advice: Advice = Advice.NONE
    ignored: Sequence[str] = ()  # The arguments that its tool does not take.
    lanes: int = 1  # How many it may run side by side.
    resumes: int | None = None
    is_denied: bool = False  # Its problem is that it may not run.

    @property
    def safe(self) -> bool:
        """Whether it joins the parallel batch."""
        return self.access.safe and not self.may_ask


def build_step(
    reply: ModelReply,
    config: PromptConfig,
    transcript: Transcript,
    card_ids: Iterator[str],
    asking: Collection[int] = (),
) -> tuple[Replied, list[Call]]:
    """Returns the record of the reply, fit to be sent back to any provider, and its calls.

    The calls at the positions ``asking`` are known to match an ask rule.
    """
    mended, found, ids = [], [], set[str]()
    for written in reply.calls:
        call = _forwarded(written, config)
        arguments, problem = _parse(call)
        resolved = _resolve(call.name, arguments, problem, config)
        if resolved.resumes in transcript.lanes:
            inherited = transcript.lanes[resolved.resumes] | resolved.arguments
            resolved = _resolve(call.name, arguments := inherited, problem, config)
            call = replace(call, arguments=msgspec.json.encode(inherited).decode())
        found.append(resolved)
        if resolved.arguments != _without_nulls(arguments):  # A stored session shows what ran.
            call = replace(call, arguments=msgspec.json.encode(resolved.arguments).decode())
        call_id, name = _unique(call.id, ids, transcript.provider_call_ids), legal_name(resolved.card.tool)
        mended.append(ToolCall(call_id, name, call.arguments if arguments else "{}", call.provider_data))
    for position in asking:
        found[position] = replace(found[position], may_ask=True)
    order = dispatch_order([call.safe for call in found])
    calls = list(_with_lanes((_numbered(found[position], next(card_ids)) for position in order), transcript))
    reply = replace(reply, calls=tuple(mended))
    return Replied(reply, tuple(call.card for call in calls), tuple(order)), calls


def _with_lanes(calls: Iterable[Call], transcript: Transcript) -> Iterator[Call]:
    """Give each new lane its number. A lane can be resumed only if it has ended before this step."""
    count, busy = transcript.lane_count, set[int]()
    for call in calls:
        if call.card.agent is not None:
            number, refusal = call.resumes, None
            if number in busy:
                refusal = f"Lane {number} is running in this step."
            elif number is not None and number not in transcript.lanes:
                known = listed(list(map(str, transcript.lanes)), 50) or "none"
                refusal = f"Lane {number} does not exist. Earlier lanes: {known}."
            if number is None or refusal:
                number = count = count + 1
            busy.add(number)
            call = replace(call, card=replace(call.card, lane_number=number), problem=call.problem or refusal)
        yield call


def reads_that_ask(reply: ModelReply, config: PromptConfig, token: CancelToken) -> list[int]:
    """The positions of the reads that an ask rule covers, once their tools have followed symlinks.

    It is for another thread than the session's.
    """
    positions = []
    for position, written in enumerate(reply.calls):
        meant = _forwarded(written, config)
        call = _resolve(meant.name, *_parse(meant), config)
        if call.tool and call.safe and call.card.locations and not call.problem:
            with contextlib.suppress(Exception):  # It will fail again as a call, and be reported then.
                if config.rules.ask.reads.match_any(call.tool.prepare(call.arguments, token).intent.paths):
                    positions.append(position)
    return positions


def single_call(first: CallFirst) -> Call:
    return _numbered(_resolve(first.tool, first.arguments, None, first.config), first.card_id)


def labelled(card: Card, label: Label) -> Card:
    locations = tuple(map(storable, label.locations))
    return replace(card, title=storable(label.title), kind=label.kind, locations=locations, agent=label.agent)


def announcement(card: Card, arguments: Arguments) -> CallQueued:
    return CallQueued(card.id, card.tool, card.title, card.kind, card.locations, arguments, card.lane_number)


def _forwarded(call: ToolCall, config: PromptConfig) -> ToolCall:
    """Turn a call of an index into one of the tool that runs, which rules, hooks and the user must see."""
    index = config.tools.get(call.name)
    if isinstance(index, ToolIndex) and (meant := index.forwarded(_parse(call)[0])):
        return ToolCall(call.id, *meant, call.provider_data)
    return call


def _parse(call: ToolCall) -> tuple[Arguments, str | None]:
    try:
        return msgspec.json.decode(call.arguments.strip() or "{}", type=Arguments | None) or {}, None
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        return {}, f"The arguments must be one JSON object ({error}). They began: {call.arguments[:200]}"


def _without_nulls(arguments: Arguments) -> Arguments:
    return {key: value for key, value in arguments.items() if value is not None}


def _resolve(name: str, arguments: Arguments, problem: str | None, config: PromptConfig) -> Call:
    name, arguments = tool_name(name, config.tools), _without_nulls(arguments)
    if tool := config.tools.get(name):
        try:
            arguments, ignored = mend(tool, arguments)
        except ToolError as error:
            problem, ignored = str(error), []
        label = tool.label(arguments)
        card, may_ask = labelled(Card("", name, ""), label), config.rules.may_ask(name, label, arguments)
        return Call(
            card,
            arguments,
            tool.access(arguments),
            tool,
            config.hooks,
            problem,
            may_ask,
            ignored=ignored,
            lanes=label.lanes,
            resumes=label.resumes,
        )
    offered = ", ".join(spec.name for spec in config.specs if spec.name in config.tools) or "none"
    problem = f"The tool {name!r:.100} is not available here. Your tools: {offered}."
    card = labelled(Card("", name, ""), Label(name or "Unnamed tool"))
    return Call(card, arguments, Access.EXTERNAL, problem=problem, is_denied=name in config.out_of_scope)


def _numbered(call: Call, card_id: str) -> Call:
    return replace(call, card=replace(call.card, id=card_id))


def _unique(wanted: str, in_reply: set[str], earlier: set[str]) -> str:
    chosen, number = wanted, len(earlier) + len(in_reply)
    while not chosen or chosen in in_reply or chosen in earlier:
        number += 1
        chosen = f"call{number:05}"  # Nine letters and digits, which even the strictest API takes.
    in_reply.add(chosen)
    return chosen
