import pytest

from anvil.core.cancel_token import CancelSource
from anvil.core.errors import CancelledError, ConfigError
from anvil.providers.local import STARTER
from tests.support.waiting import eventually


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return sorted(str(path.relative_to(folder)) for path in found)


def under_way(lines):
    return eventually(lambda: any(line.endswith("%") for line in lines))


def test_six_lanes_share_one_download_and_one_server(hub, new_servers, ask, children, home):
    servers, lines = new_servers(hub.url), []
    lanes = [ask(servers, hub.NAME, lines.append) for _ in range(6)]

    assert len({lane.result() for lane in lanes}) == len(children()) == 1
    title = f"Downloading {hub.NAME} (30 MB)"
    assert lines == [title, f"{title}: 30%", f"{title}: 60%", f"{title}: 100%", "Loading tiny.gguf"]
    assert {path for _, path in hub.requests} == {"/acme/tiny/resolve/main/q8/tiny.gguf"}, "no telemetry"
    assert hub.downloads == 1
    assert files(home) == [".gitconfig", f"anvil/cache/models/{hub.NAME}"]


def test_a_downloaded_model_needs_no_network(hub, new_servers, ask):
    ask(new_servers(hub.url), hub.NAME).result()
    assert ask(new_servers(), hub.NAME).result().base_url.endswith("/v1")


def test_cancelling_one_waiter_leaves_the_other_its_download_and_progress(hub, new_servers, ask):
    hub.flowing.clear()
    servers, source, early, late = new_servers(hub.url), CancelSource(), [], []
    first, second = ask(servers, hub.NAME, early.append, source.token), ask(servers, hub.NAME, late.append)
    under_way(early)

    source.cancel()
    assert isinstance(first.exception(), CancelledError)
    hub.flowing.set()

    second.result()
    assert late[-2].endswith("100%")
    assert hub.downloads == 1


def test_cancelling_the_last_waiter_stops_the_download_and_leaves_nothing(
    hub, new_servers, ask, children, models
):
    hub.flowing.clear()
    servers, source, lines = new_servers(hub.url), CancelSource(), []
    ask(servers, hub.NAME, lines.append, source.token)
    under_way(lines)

    source.cancel()
    eventually(lambda: not children())
    assert files(models) == []

    hub.flowing.set()
    ask(servers, hub.NAME).result()
    assert files(models) == [hub.NAME]


def test_a_second_process_waits_for_the_download_of_the_first(hub, new_servers, ask):
    hub.flowing.clear()
    lines, waiting = [], []
    first = ask(new_servers(hub.url), hub.NAME, lines.append)
    under_way(lines)
    second = ask(new_servers(hub.url), hub.NAME, waiting.append)
    assert "Waiting for another process" in eventually(lambda: waiting)[0]

    hub.flowing.set()
    assert first.result() != second.result()
    assert hub.downloads == 1


def test_what_a_killed_download_left_is_never_used_and_is_swept_up(hub, new_servers, ask, children, models):
    hub.flowing.clear()
    servers, lines = new_servers(hub.url), []
    doomed = ask(servers, hub.NAME, lines.append)
    under_way(lines)
    children()[0].kill()
    assert "killed by signal 9" in str(doomed.exception())
    assert not (models / hub.NAME).exists()

    hub.flowing.set()
    ask(servers, hub.NAME).result()
    assert files(models) == [hub.NAME]


def test_a_download_that_is_no_model_is_not_kept(hub, new_servers, ask, models):
    hub.content = b"<html>Sign in to this network</html>"
    with pytest.raises(ConfigError, match="not a GGUF file"):
        ask(new_servers(hub.url), hub.NAME).result()
    assert files(models) == []


def test_a_model_larger_than_the_disk_is_refused_before_it_is_downloaded(hub, new_servers, ask):
    hub.claimed_size = 10**18
    with pytest.raises(ConfigError, match="Not enough disk space"):
        ask(new_servers(hub.url), hub.NAME).result()
    assert hub.downloads == 0


def test_a_file_in_the_workspace_never_stands_in_for_one_on_the_hub(hub, tiny, new_servers, ask, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    (tiny.parent / "acme/tiny").mkdir(parents=True)
    tiny.rename("acme/tiny/other.gguf")
    with pytest.raises(ConfigError, match=r"no such file.* write \./acme/tiny/other\.gguf"):
        ask(new_servers(hub.url), "acme/tiny/other.gguf").result()


def test_without_a_network_the_error_names_the_address(tiny, new_servers, ask, dead_url):
    with pytest.raises(ConfigError, match=f"Cannot download ibm-granite/.* from {dead_url}: .*refused"):
        ask(new_servers(), STARTER).result()
