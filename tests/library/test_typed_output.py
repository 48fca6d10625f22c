"""A type as the response schema."""

import dataclasses
import datetime
import threading
from pathlib import Path

import msgspec
import pytest

import anvil
from anvil.testing import ScriptedModel


@dataclasses.dataclass
class Finding:
    file: Path
    day: datetime.date | None = None

    def __post_init__(self):
        assert not self.file.is_absolute(), "the path must be relative"


class Tree(msgspec.Struct):
    name: str
    children: list["Tree"] = []


@pytest.mark.parametrize(
    ("kind", "answer", "value"),
    [
        (Finding, '{"file": "a", "day": "2020-01-02"}', Finding(Path("a"), datetime.date(2020, 1, 2))),
        (list[Finding], '[{"file": "a"}]', [Finding(Path("a"))]),
        (Tree, '{"name": "a", "children": [{"name": "b"}]}', Tree("a", [Tree("b")])),
    ],
)
def test_the_answer_has_the_type(open_session, kind, answer, value):
    reply = open_session(ScriptedModel([answer]), store=True).prompt("go", response_schema=kind)
    assert list(reply)[-1].result == reply.result()
    assert reply.result().structured_output.validated_output == value


@pytest.mark.parametrize(
    ("wrong", "error"),
    [("{}", "required"), ('{"file": "a", "day": "soon"}', "date"), ('{"file": "/a"}', "must be relative")],
)
def test_what_the_type_refuses_is_corrected_once(open_session, wrong, error):
    mended = open_session(ScriptedModel([wrong, '{"file": "a"}'])).run("go", response_schema=Finding)
    assert mended.structured_output.validated_output == Finding(Path("a"))
    output = open_session(ScriptedModel([wrong, wrong])).run("go", response_schema=Finding).structured_output
    assert (output.status, error in output.errors[0]) == ("validation_error", True)


def test_a_secret_is_redacted_inside_the_type(open_session, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "abc123def456ghi")
    result = open_session(ScriptedModel(['{"file": "abc123def456ghi"}'])).run("go", response_schema=Finding)
    assert result.structured_output.validated_output == Finding(Path("[redacted]"))


def test_a_type_that_json_cannot_hold_is_refused(open_session):
    with pytest.raises(anvil.UsageError, match="cannot be described"):
        open_session(ScriptedModel([])).prompt("go", response_schema=threading.Thread)
