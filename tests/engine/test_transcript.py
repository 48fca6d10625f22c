from hypothesis import given
from hypothesis import strategies as st

from anvil.core.records import CallBegan, CallEnded, ImagesDropped, PermissionAnswered, Replied
from anvil.core.results import clip, settled
from anvil.core.values import (
    Card,
    Image,
    ModelReply,
    Outcome,
    SkillActivated,
    Text,
    ToolCall,
    Turn,
    Usage,
    UserMessage,
)
from anvil.engine.progress import repaired
from anvil.engine.transcript import Transcript

QUESTION = UserMessage((Text("question"),))


def step(order):
    calls = tuple(ToolCall(f"id{position}", "tool", "{}") for position in range(len(order)))
    return Replied(ModelReply(calls=calls), tuple(Card(f"card{p}", "tool", "") for p in order), tuple(order))


def restored(records):
    transcript = Transcript()
    for record in repaired(records):
        transcript.add(record)
    return transcript


@given(st.permutations(range(5)), st.permutations(range(5)), st.integers(0, 10))
def test_a_journal_cut_anywhere_gives_each_call_one_result_in_dispatch_order(order, completion, kept):
    happened = [r for p in completion for r in (CallBegan(f"card{p}"), CallEnded(f"card{p}", Outcome("ok")))]
    _, turn, _ = restored([QUESTION, step(order), *happened[:kept], QUESTION]).entries
    assert [result.provider_call_id for result in turn.results] == [f"id{position}" for position in order]
    for position, result in zip(order, turn.results, strict=True):
        progress = sum(record.card_id == f"card{position}" for record in happened[:kept])
        assert ["was not run", "effect is unknown", "ok"][progress] in result.text


def test_a_record_in_mid_step_is_not_taken_for_a_kill():
    others = [PermissionAnswered("card0", "allow"), SkillActivated("ship", "/ship", "Ship it.")]
    transcript = restored([step([0]), *others, CallEnded("card0", Outcome("ok"))])
    assert ([result.text for result in transcript.entries[0].results], [*transcript.skills]) == (
        ["ok"],
        ["ship"],
    )


def test_a_second_result_for_a_call_is_ignored():
    results = [CallEnded("card0", Outcome(text)) for text in ("first", "second")]
    (turn,) = restored([step([0, 1]), *results]).entries
    assert turn.results[0].text == "first"


def test_the_estimate_counts_results_that_have_not_been_sent():
    reply = ModelReply(calls=(ToolCall("a", "tool", "{}"),), usage=Usage(input_tokens=5000))
    records = [Replied(reply, (Card("c", "tool", ""),), (0,)), CallEnded("c", Outcome("x" * 30_000))]
    assert 15_000 <= restored(records).tokens(overhead=20_000) < 15_100


def test_dropping_images_keeps_the_text_around_them():
    image = Image("image/png", "AAAA")
    records = [
        UserMessage((Text("see"), image)),
        step([0]),
        CallEnded("card0", Outcome("shot", images=(image,))),
    ]
    assert restored(records).has_images
    transcript = restored([*records, ImagesDropped()])
    message, turn = transcript.entries
    assert not transcript.has_images
    assert message.parts[0] == Text("see")
    assert isinstance(turn, Turn)
    assert turn.results[0].text.startswith("shot")


@given(st.text(st.characters(), max_size=400), st.integers(100, 300))
def test_a_clipped_text_fits_and_is_valid(text, limit):
    assert len(clip(text, limit).encode()) <= limit


def test_a_long_failure_keeps_its_mark_its_start_and_its_end():
    text = settled(Outcome("start" + "é" * 60_000 + "end", failed=True)).labelled_text
    assert len(text.encode()) <= 50_000
    assert text.startswith("Error: start")
    assert text.endswith("end")
    assert "To get the rest" in text
