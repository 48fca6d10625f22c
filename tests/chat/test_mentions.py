"""What the paths in a message attach, and how ``@`` finds them."""

import pytest

import anvil
from anvil.cli.chat.mentions import FileFinder, as_mentions, attach

PNG = b"\x89PNG\r\n\x1a\n" + bytes(64)


@pytest.fixture(autouse=True)
def files(repo, home):
    (repo / "documentation").mkdir()
    (repo / "documentation/index.rst").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\nthree\r\n")
    (repo / "ignored_index").write_text("x")
    (repo / ".gitignore").write_text("ignored_*")
    (home / "my shot (1).png").write_bytes(PNG)
    (home / "notes").write_text("PRIVATE")
    (home / "text.png").write_text("PRIVATE")
    (repo / "link").symlink_to(home / "notes")


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("see @documentation/.", "index.rst"),
        ("(@documentation/index.rst:2-9)", "two\r\nthree\r\n"),
        ("@documentation/index.rst#L1", "one\r\n"),
    ],
)
def test_a_folder_or_a_range_of_lines_is_attached(repo, text, content):
    (part,), problems = attach(text, repo)
    assert (part.content, problems) == (content, [])


@pytest.mark.parametrize(
    "form",
    [
        r"@~/my\ shot\ (1).png",
        r"{}/my\ shot\ \(1\).png",
        "'{}/my shot (1).png'",
        "file://{}/my%20shot%20(1).png",
    ],
)
def test_an_image_is_attached_from_anywhere_however_it_was_dropped(repo, home, form):
    for text in form.format(home), as_mentions(form.format(home)):
        (part,), problems = attach(f"see {text} now", repo)
        assert (part.media_type, problems) == ("image/png", [])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("~/notes", "outside"),
        ("~/text.png", "outside"),
        ("link", "outside"),
        ("..", "outside"),
        ("missing.py", "no such file"),
        ("documentation/index.rst:7", "lines 1 to 3"),
    ],
)
def test_what_is_not_attached_is_said(repo, name, cause):
    parts, (problem,) = attach(f"see @{name}/" if name == ".." else f"see @{name}", repo)
    assert parts == []
    assert cause in problem


def test_other_text_stays_as_it_is(repo):
    assert attach("mail me@example.invalid @ noon, or see /usr/bin", repo) == ([], [])
    assert as_mentions("it's in /tmp") == "it's in /tmp"


@pytest.mark.parametrize("typed", ["index", "docidx", "documentation/i"])
def test_a_few_letters_find_a_file_that_git_does_not_ignore(repo, typed):
    with anvil.Runtime() as runtime:
        assert list(FileFinder(runtime).matches(repo, typed)) == ["documentation/index.rst"]
