"""From the calls that a model wrote to the calls of a step: mended, classified, and in dispatch order."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from actors.events import CallQueued
from actors.model import legal_name
from actors.ports import Briefing, Delegator
from actors.records import Card, Replied, Reply, ToolCall, Value
from actors.results import storable
from actors.schedule import dispatch_order
from actors.tool import Arguments, Effect, Label, Tool


class Call(Value, frozen=True):
    """One call of a step. It has a ``tool``, a ``delegator``, or a ``problem`` that keeps it from running."""

    card: Card
    arguments: Arguments
    effect: Effect
    tool: Tool | None = None
    delegator: Delegator | None = None
    problem: str | None = None


def plan_step(
    reply: Reply, briefing: Briefing, taken_ids: set[str], card_ids: Iterator[str]
) -> tuple[Replied, list[Call]]:
    """Returns the record of the reply, fit to be sent back to any provider, and its calls."""
    mended, found, ids = [], [], set[str]()
    for call in reply.calls:
        arguments, problem = _parse(call)
        found.append(_resolve(call.name, arguments, problem, briefing))
        mended.append(
            ToolCall(
                _unique(call.id, ids, taken_ids),
                legal_name(call.name),
                call.arguments if arguments else "{}",
                call.sealed,
            )
        )
    order = dispatch_order([call.effect.safe for call in found])
    calls = [_numbered(found[position], next(card_ids)) for position in order]
    reply = msgspec.structs.replace(reply, calls=tuple(mended))
    return Replied(reply, tuple(call.card for call in calls), tuple(order)), calls


def announcement(card: Card, arguments: Arguments) -> CallQueued:
    return CallQueued(card.id, card.tool, card.title, card.kind, card.locations, arguments)


def _parse(call: ToolCall) -> tuple[Arguments, str | None]:
    try:
        return msgspec.json.decode(call.arguments.strip() or "{}", type=Arguments | None) or {}, None
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        return {}, f"The arguments must be one JSON object ({error}). They began: {call.arguments[:200]}"


def _resolve(name: str, arguments: Arguments, problem: str | None, briefing: Briefing) -> Call:
    arguments = {key: value for key, value in arguments.items() if value is not None}
    if tool := briefing.tools.get(name):
        return Call(_card(name, tool.label(arguments)), arguments, tool.effect, tool=tool, problem=problem)
    if (delegator := briefing.delegator) and name == delegator.spec.name:
        card = _card(name, delegator.label(arguments))
        return Call(card, arguments, delegator.effect(arguments), delegator=delegator, problem=problem)
    offered = ", ".join(spec.name for spec in briefing.specs) or "none"
    problem = f"The tool {name!r:.100} is not available here. Your tools: {offered}."
    return Call(_card(name, Label(name or "Unnamed tool")), arguments, Effect.EXTERNAL, problem=problem)


def _card(name: str, label: Label) -> Card:
    return Card("", name, storable(label.title), label.kind, tuple(map(storable, label.locations)))


def _numbered(call: Call, card_id: str) -> Call:
    return msgspec.structs.replace(call, card=msgspec.structs.replace(call.card, id=card_id))


def _unique(wanted: str, in_reply: set[str], earlier: set[str]) -> str:
    chosen, number = wanted, len(earlier) + len(in_reply)
    while not chosen or chosen in in_reply or chosen in earlier:
        number += 1
        chosen = f"call{number:05}"  # Nine letters and digits, which even the strictest API takes.
    in_reply.add(chosen)
    return chosen
