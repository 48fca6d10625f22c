"""What a session shows and keeps of a command: its output as it runs, all of a long one, and no key."""

import re
import time
from pathlib import Path

import anvil
from anvil.core.tool import INTERVAL_SECS
from anvil.testing import Call, ScriptedModel
from tests.support.model_server import calls
from tests.support.scripts import in_turn, shell

KEY = "sk-test-0123456789"


def test_a_running_command_shows_its_latest_output_at_a_bounded_rate(open_session, repo):
    command = (
        "until [ -e go ]; do echo flood; done; printf '1%%\\rlast'; until [ -e end ]; do sleep .01; done"
    )
    session = open_session(ScriptedModel([Call("run_shell_command", command=command), "Done."]))
    started, events, shown = time.monotonic(), [], []
    for event in session.prompt("Go."):
        events.append(type(event))
        if isinstance(event, anvil.CallProgress):
            shown.append(event.text)
            (repo / ("end" if event.text.endswith("\nlast") else "go")).touch()
    assert 2 <= len(shown) <= (time.monotonic() - started) / INTERVAL_SECS
    assert max(map(len, shown)) <= 4000
    running = events[events.index(anvil.CallStarted) + 1 : events.index(anvil.CallFinished)]
    assert running.count(anvil.CallProgress) == len(shown)


def test_long_output_lasts_as_long_as_its_session(repo):
    for store in (True, False):
        model = ScriptedModel([Call("run_shell_command", command="seq 50000"), "Done."])
        with anvil.Runtime(model=model, store=store, allow=["Bash"], no_bifrost=True) as runtime:
            (session := runtime.new_session(repo)).run("Go.")
            kept = Path(re.search(r"is in (\S+) for", model.requests[-1].results[0])[1])
            assert kept.read_text().count("\n") == 50_000
            session.close()
            assert kept.exists() == store
            if store:
                runtime.delete_session(session.id)
            assert not kept.parent.exists()


def test_the_models_key_is_in_no_result_card_or_stored_file(launch, model, repo, home):
    (repo / "secrets").write_text(f"KEY={KEY}\nA=1\n")
    (repo / "one-line").write_text(f" {KEY}" * 5000)
    model.script = in_turn(
        calls(
            shell("cat one-line; sleep .4; exit 1"),
            shell(f"echo {KEY}"),
            ("edit", {"file_path": "secrets", "old_string": "A=1", "new_string": "A=2"}),
            ("read_file", {"file_path": "one-line"}),
            ("grep_search", {"pattern": "KEY| "}),
        )
    )
    editor = launch()
    editor.choose = lambda _: "allow"
    editor.prompt()
    assert (repo / "secrets").read_text() == f"KEY={KEY}\nA=2\n"
    assert all("[redacted]" in result for result in model.requests[-1].results if "Edited" not in result)
    stored = [
        path.read_text("latin-1") for name in ("*.jsonl", "*.db*", "*.txt") for path in home.rglob(name)
    ]
    for text in (*model.requests[-1].results, str(editor.frames), *stored):
        assert KEY[:7] not in text
        assert KEY[-9:] not in text
