import pytest

from anvil.core.values import Image
from anvil.mcp.tool import MAX_IMAGE_LENGTH, MAX_IMAGES, outcome


def text(words):
    return {"type": "text", "text": words}


def image(data="AAAA", kind="image/png"):
    return {"type": "image", "mimeType": kind, "data": data}


def resource(**fields):
    return {"type": "resource", "resource": {"uri": "db://a", **fields}}


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (resource(text="rows"), "<attachment uri='db://a'>\nrows\n</attachment>"),
        (resource(blob="AAAA"), "[binary resource left out: db://a]"),
        (
            {"type": "resource_link", "uri": "db://a", "name": "A", "description": "Rows."},
            "[A](db://a) Rows.",
        ),
        ({"type": "audio", "data": "AAAA"}, "[audio left out]"),
        ({"type": "novel"}, '{"type":"novel"}'),
        (image(kind="image/svg+xml"), "[image left out: models do not read image/svg+xml]"),
        (image("é"), "[image left out: it is not base64]"),
        (image("A" * (MAX_IMAGE_LENGTH + 4)), "[image left out: it is over 5000000 bytes in base64]"),
    ],
)
def test_each_kind_of_content_is_told_in_order(block, expected):
    result = outcome({"content": [text("before"), block, text("after")]})
    assert (result.text, result.images) == (f"before\n{expected}\nafter", ())


def test_images_reach_the_model_up_to_a_limit():
    result = outcome({"content": [image("AA\nAA"), resource(mimeType="image/png", blob="AAAA")] * MAX_IMAGES})
    assert result.images == (Image("image/png", "AAAA"),) * MAX_IMAGES
    assert "left out" in result.text


@pytest.mark.parametrize(
    ("texts", "structured", "expected"),
    [
        ([], {"a": "é"}, '{"a":"é"}'),
        (["2 rows"], {"rows": [1, 2]}, '2 rows\n{"rows":[1,2]}'),
        (['{"a": 1}'], {"a": 1}, '{"a": 1}'),
        (["hello"], {"result": "hello"}, "hello"),
        (["1", "2"], {"result": [1, 2]}, "1\n2"),
        (["hello"], {"content": "hello"}, "hello"),
        (["x" * 100], {"body": "x" * 100, "size": 1}, "x" * 100 + '\n{"body":"[as above]","size":1}'),
        ([], {"result": []}, '{"result":[]}'),
        ([], None, "(no content)"),
    ],
)
def test_structured_content_is_added_unless_the_text_has_it(texts, structured, expected):
    assert outcome({"content": list(map(text, texts)), "structuredContent": structured}).text == expected


def test_an_image_is_not_sent_again_as_structured_text():
    result = outcome({"content": [image()], "structuredContent": {"content": [image()]}})
    assert (result.text, len(result.images)) == ("[image 1: image/png]", 1)


def test_an_error_result_fails_and_keeps_its_text():
    result = outcome({"content": [text("no")], "isError": True})
    assert (result.failed, result.text) == (True, "no")
