"""The rules of what is stored, and of what the model is still sent."""

from anvil.core.events import CallFinished
from anvil.core.values import Text, UserMessage
from tests.simulation.history import NEVER
from tests.simulation.model import is_turn


def a_mutation_is_stored_as_started_before_it_starts(history):
    for work in history.mutations:
        if work.began < (work.announced if work is work.call.landing else work.call.start_stored):
            yield f"{work.call} started off the record"


def a_kill_loses_nothing_finished_and_hides_nothing_begun(history):
    mutated = {work.call for work in history.mutations}
    for step in history.steps:
        for call in step.calls if step.calls[0].conversation.prompt.killed else []:
            texts = [outcome.labelled_text for outcome in call.restored]
            shown = [event.text for _, event in call.events if isinstance(event, CallFinished)]
            if len(texts) != step.stored:
                yield f"{call} came back with {len(texts)} results"
            elif shown and not history.mishaps and texts != shown:
                yield f"{call} was shown as {shown}, but came back as {texts}"
            elif texts and call.restored != call.results:
                if call in mutated and not call.landing and "effect is unknown" not in texts[0]:
                    yield f"{call} had begun, but came back as {texts}"
                if call.start_stored == NEVER and "was not run" not in texts[0]:
                    yield f"{call} had not begun, but came back as {texts}"


def the_records_give_back_the_conversation(history):
    for live, loaded in history.reloads:
        if live != loaded:
            yield f"the session held {live}, but its records give {loaded}"


def the_records_give_back_all_usage(history):
    for live, loaded in history.usages:
        if live != loaded:
            yield f"the session counted {live}, but its records give {loaded}"


def compaction_keeps_the_current_request(history):
    for conversation in history.conversations:
        message = UserMessage((Text(conversation.name),))
        for _, request in conversation.requests:
            if is_turn(request) and message not in request.entries:
                yield f"{conversation} lost its request"
