import pytest

from anvil.config.parsing import YamlError, load_yaml


def test_ordinary_anchors_and_merges_work():
    assert load_yaml("a: &a {x: 1}\nb: {<<: *a, y: 2}") == {"a": {"x": 1}, "b": {"x": 1, "y": 2}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: c: d", r"^line 2: mapping values are not allowed here$"),
        ('a: 1\nb: "open\n\n\n', r"^line 2: .*quoted scalar"),
        ("key: SECRET\nkey: SECRET", r'^line 2: .*duplicate key "key"$'),
        ("a: 1\nb: \x00", r"^line 2: control characters"),
        ("a: !!python/name:os.getcwd", r"^line 1: .*constructor"),
        ("a: 2024-13-45", "month"),
        ("a: &a [*a]", "aliases"),
        (f"a: &a {'x' * 1000}\nb: [{'*a, ' * 200}]", "aliases"),
        (
            "k0: &k0 {a: b}\n" + "".join(f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}\n" for n in range(40)),
            "aliases",
        ),
        ("- a\n" * 100_000, "more than 10,000"),
        ("[" * 100_000, "nested"),
        ("- " * 100_000, "nested"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_bad_text_is_refused_in_one_line(text, message):
    with pytest.raises(YamlError, match=message):
        load_yaml(text)
