"""The Markdown in ``anvil show --html``."""

import json

from bs4 import BeautifulSoup

from tests.support.model_server import says

REPLY = """| a |
|---|
| **b** |

<script>x()</script> <img src=x onerror=x()> [bad](javascript:x()) [near](/etc/passwd) <data:text/html,x>
[good](https://example.invalid/a) ![a "picture"](https://example.invalid/p.png)
"""


def test_replies_are_drawn_and_nothing_in_them_runs_or_loads(command, model, tmp_path):
    model.script = lambda request: says(REPLY)
    session = json.loads(command("-p", "go", "--output-format", "json").stdout)["session_id"]
    command("show", session, "--html", str(tmp_path / "page.html"))
    page = BeautifulSoup((tmp_path / "page.html").read_text(), "lxml")
    assert page.select_one("td strong").text == "b"
    assert page.select("script, [src], [onerror]") == []
    assert [link["href"] for link in page.select("a")] == [
        f"https://example.invalid/{n}" for n in ("a", "p.png")
    ]
