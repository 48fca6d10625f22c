import os

import pytest

import anvil
from anvil.cli import flags
from anvil.cli.flags import RUN_FLAGS
from anvil.config.settings import Settings, load_settings
from anvil.core.errors import ConfigError


@pytest.fixture
def load(tmp_path):
    def from_text(text, environ=(), **arguments):
        (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(arguments, dict(environ), tmp_path / "config.yaml")

    return from_text


def test_flags_win_over_the_environment_which_wins_over_the_file(load):
    file = "max_turns: 1\nllm_retries: 1\nmodel: file::x"
    settings = load(file, {"ANVIL_MAX_TURNS": "2", "ANVIL_LLM_RETRIES": "2", "ANVIL_MODEL": ""}, max_turns=0)
    assert (settings.max_turns, settings.llm_retries, settings.model) == (0, 2, "file::x")


@pytest.mark.parametrize(
    "text",
    [
        "max_turns: 3\npermission_mode: readOnly\nallow: [Write]\nno_web: true\nmodel: a::b",
        "\ufeffMax-Turns: '3'\r\npermission_mode: read-only\r\nallow: Write\r\n"
        "no_web: yes\r\ndefault_model: a::b\r\n",
        '{"max_turns": 3, "permission_mode": "READONLY", "allow": ["Write"], '
        '"no_web": true, "model": "a::b", "web": null}',
    ],
)
def test_the_forms_that_people_write_mean_the_same(load, text):
    assert load(text) == Settings(
        max_turns=3, permission_mode="readOnly", allow=("Write",), no_web=True, model="a::b"
    )


def test_a_flag_adds_to_the_configs_restrictions_and_replaces_its_grants(load):
    settings = load("deny: [Read(.env)]\nallow: [Write]", deny=["Bash(rm:*)"], allow=["Bash(ls)"])
    assert (settings.deny, settings.allow) == (("Read(.env)", "Bash(rm:*)"), ("Bash(ls)",))


def test_an_empty_file_is_no_error(load):
    assert load("# nothing yet\n") == Settings()


def test_paths_in_the_file_start_from_its_folder(load, tmp_path, home):
    assert load("agents_dir: [mine, ~/theirs]").agents_dir == (str(tmp_path / "mine"), str(home / "theirs"))


def test_numbers_in_a_servers_arguments_are_text(load):
    server = load("mcp_servers: {db: {command: x, args: [--port, 8080], env: {DEBUG: true}}}").mcp_servers[
        "db"
    ]
    assert (server.args, server.env) == (("--port", "8080"), {"DEBUG": "true"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_trns: 3", "Did you mean max_turns"),
        ("max_turns: -1", "max_turns"),
        ("web: {allow_host: [a]}", "web: there is no setting 'allow_host'"),
        ("providers: {a: {base_url: x, api_key: y}}", "providers.a: .* Did you mean api_key_env"),
        ("mcp_servers: {a: {command: x}, b: {args: 1}}", "mcp_servers.b.args: Expected"),
        ("permission_mode: root", "The modes are"),
        ("model: a\nMODEL: b", "set twice"),
        ("model: [open", "line 1"),
        ("- a list", "key: value"),
        ("llm_idle_timeout_secs: .nan", "llm_idle_timeout_secs"),
        ("model: x".encode("utf-16"), "UTF-8"),
        pytest.param("#" * 300_000, "256 KiB", id="huge"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(load, text, cause):
    with pytest.raises(ConfigError, match=rf"config\.yaml: .*{cause}"):
        load(text)


def test_a_pipe_in_its_place_is_refused(tmp_path):
    os.mkfifo(tmp_path / "config.yaml")
    with pytest.raises(ConfigError, match="regular file"):
        load_settings({}, {}, tmp_path / "config.yaml")


def test_a_file_named_yml_is_not_silently_left_out(tmp_path):
    (tmp_path / "config.yml").write_text("permission_mode: readOnly")
    with pytest.raises(ConfigError, match="Rename it"):
        load_settings({}, {}, tmp_path / "config.yaml")


def test_a_repeated_flag_adds_up_on_both_sides_of_a_command():
    assert flags.parse(["--add-dir", "a", "agents", "--add-dir", "b"])["add_dir"] == ["a", "b"]


def test_a_broken_variable_is_named(load):
    with pytest.raises(ConfigError, match="ANVIL_MAX_TURNS"):
        load("", {"ANVIL_MAX_TURNS": "many"})


def test_every_flag_that_is_not_about_one_run_can_be_set_in_the_config():
    names = {action.dest for action in flags._parser()._actions}
    assert names - set(Settings.__struct_fields__) == {"help", "version", "words", "prompt", *RUN_FLAGS}


def test_a_config_in_the_workspace_is_never_read(command, repo):
    (repo / "config.yaml").write_text("model: [broken")
    assert command("-p", "go").returncode == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("web:\n\tallow_private: true", "line 2: YAML takes no tab"),
        ("no_web: true\nmax_turns:\t3", "line 2: YAML takes no tab"),
        ("no_web: true\nmax_turns:\xa03", "line 2: it has a no-break space"),
        ("web:\n\xa0\xa0allow_private: true", "line 2: it has a no-break space"),
    ],
)
def test_a_tab_or_a_no_break_space_is_named_with_its_line(configure, text, cause):
    configure(text)
    with pytest.raises(anvil.ConfigError, match=cause):
        anvil.Runtime()
