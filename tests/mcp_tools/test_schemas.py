import pytest
from hypothesis import given
from hypothesis import strategies as st

from anvil.mcp.listing import object_schema

TEXT = {"type": "string"}
ONE, TWO = {"const": 1}, {"const": 2}


def test_a_sound_schema_is_unchanged():
    schema = {
        "type": "object",
        "properties": {"required": TEXT, "items": {"$ref": "#/$defs/Item", "default": None}},
        "required": ["required"],
        "additionalProperties": False,
        "$defs": {"Item": {"type": "array", "items": TEXT}},
    }
    assert object_schema(schema) == schema


@pytest.mark.parametrize(
    ("schema", "properties", "required"),
    [
        ({}, {}, None),
        ({"type": ["object", "null"], "properties": None, "required": None}, {}, None),
        (
            {"properties": {"a": {"type": "array", "required": True}}},
            {"a": {"type": "array", "items": {}}},
            None,
        ),
        (
            {"properties": {"a": {"items": [TEXT]}, "b": True}},
            {"a": {"items": {"anyOf": [TEXT]}}, "b": {}},
            None,
        ),
        ({"allOf": [{"properties": {"a": TEXT}, "required": ["a"]}]}, {"a": TEXT}, ["a"]),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": TEXT}}}}, {"a": TEXT}, None),
        (
            {"oneOf": [{"properties": {"a": ONE}, "required": ["a"]}, {"properties": {"a": TWO}}]},
            {"a": {"anyOf": [ONE, TWO]}},
            None,
        ),
    ],
)
def test_what_model_apis_refuse_is_mended(schema, properties, required):
    mended = object_schema(schema)
    assert (mended["type"], mended["properties"], mended.get("required")) == ("object", properties, required)


keys = st.sampled_from(["properties", "required", "type", "items", "anyOf", "allOf", "$ref", "$defs", "A"])
leaves = st.sampled_from([None, True, 1, "array", "#/$defs/A"])
values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=12)


@given(st.dictionaries(keys, values))
def test_any_json_becomes_a_plain_object_schema(schema):
    mended = object_schema(schema)
    assert mended["type"] == "object"
    assert all(isinstance(shape, dict) for shape in mended["properties"].values())
    assert not {"anyOf", "allOf", "$ref"} & set(mended)
