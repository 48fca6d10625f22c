import subprocess
import sys

import httpx
import psutil
import pytest

from anvil.core.errors import CancelledError, ConfigError
from tests.providers.local.hub import TRAINED_WINDOW
from tests.support.waiting import eventually, is_running

PARENT = """
import os, sys
from anvil.config.app_dirs import AppDirs
from anvil.event_loop import EventLoopThread
from anvil.providers.local.servers import LocalServers

servers = LocalServers(AppDirs.find(os.environ), os.environ, event_loop := EventLoopThread(), None)
event_loop.spawn(lambda: servers.endpoint(sys.argv[1], lambda _: None)).result()
print("heavy:", *{"gguf", "huggingface_hub", "numpy", "xllamacpp"} & set(sys.modules), flush=True)
input()
"""


def status(endpoint, key):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.get(f"{endpoint.base_url}/models", headers=headers, trust_env=False).status_code


def test_the_server_answers_only_to_a_key_that_other_users_cannot_see(tiny, new_servers, ask, children):
    endpoint = ask(new_servers(), tiny).result()

    assert endpoint.base_url.startswith("http://127.0.0.1:")
    assert (status(endpoint, endpoint.api_key), status(endpoint, "guess")) == (200, 401)
    (child,) = children()
    assert endpoint.api_key not in str([child.cmdline(), child.environ()])


@pytest.mark.parametrize(("setting", "granted"), [(None, TRAINED_WINDOW), (256, 256)])
def test_the_window_is_the_lower_of_the_setting_and_the_models_own(tiny, new_servers, ask, setting, granted):
    assert ask(new_servers(context_window=setting), tiny).result().context_window == granted


def test_a_server_that_died_is_reported_and_started_again(tiny, new_servers, ask, children, caplog):
    servers = new_servers()
    first = ask(servers, tiny).result()
    assert ask(servers, tiny).result() is first

    children()[0].kill()
    eventually(lambda: "killed by signal 9" in caplog.text)

    second = ask(servers, tiny).result()
    assert status(second, second.api_key) == 200


def test_closing_ends_the_server_and_starts_no_other(tiny, new_servers, ask, children, caplog):
    servers = new_servers()
    ask(servers, tiny).result()
    servers.close()

    assert isinstance(ask(servers, tiny).exception(), CancelledError)
    assert (children(), caplog.text) == ([], "")


def test_the_parent_stays_light_and_quiet_and_takes_the_server_with_it_when_killed(tiny):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PARENT, tiny], text=True, **pipes) as parent:
        try:
            assert parent.stdout.readline() == "heavy:\n"
            (child,) = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
        assert parent.communicate() == ("", "")
    eventually(lambda: not is_running(child.pid))


def test_a_module_in_the_working_directory_is_not_imported(tiny, new_servers, ask, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    (tiny.parent / "xllamacpp.py").write_text("raise SystemExit('shadowed')")
    assert ask(new_servers(), tiny.name).result().context_window == TRAINED_WINDOW


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("granite", "Unknown local model 'granite'. Use granite-4.0-350m"),
        ("~/missing.gguf", "No such model file: /"),
        ("odd\udcff\n.gguf", r"No such model file: .*odd\? \.gguf"),
        ("nul\0.gguf", "Cannot start"),
        ("text.gguf", "text.gguf is not a GGUF file"),
        ("cut.gguf", "Its log ends: .*corrupted or incomplete.*cannot load .*cut.gguf"),
    ],
)
def test_a_bad_model_gets_one_line_that_names_the_cause(tiny, new_servers, ask, monkeypatch, name, cause):
    monkeypatch.chdir(tiny.parent)
    (tiny.parent / "text.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    (tiny.parent / "cut.gguf").write_bytes(tiny.read_bytes()[:-1000])
    with pytest.raises(ConfigError, match=cause) as raised:
        ask(new_servers(), name).result()
    assert str(raised.value).isprintable()
    assert "Traceback" not in str(raised.value)


def test_without_the_extra_the_error_says_how_to_install_it(new_servers, ask, monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[local\]'"):
        ask(new_servers(), "any.gguf").result()
