"""Every setting, with its type, limits and default, and how settings are loaded.

Arguments win over the environment, and that wins over ``config.yaml``.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec

from anvil.config.parsing import load_yaml
from anvil.core.errors import AnvilError, ConfigError, UsageError
from anvil.core.tool import PermissionMode as PermissionMode

StrPath = str | os.PathLike[str]
Api = Literal["openai", "anthropic", "responses"]

Texts = tuple[str, ...]
Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(gt=0)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
TimeLimit = Annotated[float, msgspec.Meta(ge=0, le=1e9)]  # Seconds, or 0 for none.
Dollars = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A part of the config. A misspelt key in it is an error, since ignoring it could drop a limit."""


class OAuthSettings(Section, frozen=True, kw_only=True):
    """How Anvil names itself to an MCP server's authorization server, where it cannot just register."""

    client_id: str | None = None
    client_secret_env: str | None = None
    issuer: str | None = None
    client_metadata_url: str | None = None

    def __post_init__(self) -> None:
        if self.client_secret_env and not (self.client_id and self.client_secret_env.isidentifier()):
            raise ValueError("client_secret_env needs a client_id, and names a variable, not the secret")


class McpServer(Section, frozen=True, kw_only=True):
    """An MCP server: either a ``command`` to start or a ``url`` to connect to.

    ``safe_tools`` vouches that those tools change nothing, so they run unasked and side by side. Without a
    ``transport``, a URL whose path ends in ``/sse`` is SSE and any other is streamable HTTP.
    """

    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}
    transport: Literal["http", "sse"] | None = None
    safe_tools: tuple[str, ...] = ()
    timeout_secs: Seconds = 300
    oauth: OAuthSettings | None = None


class ProviderSettings(Section, frozen=True, kw_only=True):
    """A provider of the user's own or, without a ``base_url``, additions to a built-in one."""

    api: Api | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    api_key_command: Annotated[str, msgspec.Meta(pattern=r"\S")] | None = None
    api_key_ttl_secs: TimeLimit = 0
    headers: dict[str, str] = {}
    models: dict[str, str] = {}  # The model that each deployment or alias is.
    client_cert: str | None = None
    client_key: str | None = None


class PriceSettings(Section, frozen=True, kw_only=True):
    """Dollars for a million tokens. A rate for the cache that is left out is the rate for ``input``."""

    input: Dollars
    output: Dollars
    cached_input: Dollars | None = None
    cache_write: Dollars | None = None


class WebSettings(Section, frozen=True, kw_only=True):
    search_url: str | None = None
    allow_hosts: tuple[str, ...] | None = None
    allow_private: bool = False


class Setting(msgspec.Struct, frozen=True):
    """How a field of ``Settings`` can be given, besides as a key of the config and a keyword of ``Runtime``.

    With a ``group``, under which ``--help`` lists it, it is also a flag. The group "one prompt" needs ``-p``.
    """

    group: str | None = None
    help: str | None = None
    metavar: str = "N"
    aliases: tuple[str, ...] = ()  # Other flags.
    env: bool = False  # It is also a variable: ANVIL_ and its name in capitals.
    cli_only: bool = False  # ``Runtime`` does not take it.

    @property
    def is_path(self) -> bool:
        """Whether it names a path. A relative one in the config starts from the config's folder."""
        return self.metavar in ("DIR", "FILE", "PATH")


MODEL, ACCESS, TOOLS, AGENTS, LANES = "model", "access", "tools", "agents", "lanes"
CHECKS, SESSIONS, ONE_PROMPT = "sandbox and checks", "sessions", "one prompt"
MAX_ATTEMPTS = 6


class Settings(Section, frozen=True, kw_only=True):
    """The one list of settings. Flags, environment variables and the keywords of ``Runtime`` come from it."""

    model: Annotated[
        str | None,
        Setting(
            MODEL, "also a provider alone, such as local", "PROVIDER::NAME", ("--default-model",), env=True
        ),
    ] = None
    reasoning_effort: Annotated[str | None, Setting(MODEL, metavar="LEVEL")] = None
    context_window: Annotated[Positive | None, Setting(MODEL, metavar="TOKENS")] = None
    instructions: Annotated[
        str | None, Setting(MODEL, "add this text, or that of @FILE, to the system prompt", "TEXT")
    ] = None
    cache_ttl: Annotated[
        Literal["5m", "1h"], Setting(MODEL, "how long Claude keeps its cache: 5m (default) or 1h", "TTL")
    ] = "5m"
    model_aliases: dict[str, str] = {}
    providers: dict[str, ProviderSettings] = {}
    prices: dict[str, PriceSettings] = {}
    max_cost_usd: Annotated[
        Dollars, Setting(MODEL, "dollars for each prompt, lanes included (default 0: no limit)")
    ] = 0
    max_turns: Annotated[
        Count, Setting(MODEL, "model requests for each prompt (default 0: no limit)", env=True)
    ] = 0
    max_repeats: Annotated[
        Count, Setting(MODEL, "repeated calls with no new result (default 0: no limit)", env=True)
    ] = 0
    llm_idle_timeout_secs: Annotated[
        Seconds, Setting(MODEL, "wait for a reply to start (default 300)", env=True)
    ] = 300
    llm_stall_timeout_secs: Annotated[
        Seconds, Setting(MODEL, "wait between its chunks (default 60)", env=True)
    ] = 60
    llm_retries: Annotated[
        Count, Setting(MODEL, "further attempts after a passing failure (default 3)", env=True)
    ] = 3

    cwd: Annotated[
        str | None, Setting(ACCESS, "the directory for -p and the listings", "DIR", cli_only=True)
    ] = None
    add_dir: Annotated[Texts, Setting(ACCESS, "another directory that tools may use", "DIR")] = ()
    permission_mode: Annotated[
        PermissionMode | None,
        Setting(ACCESS, "default, acceptEdits, plan, readOnly or bypassPermissions", "MODE"),
    ] = None
    allow: Annotated[
        Texts, Setting(ACCESS, "approve a tool, or commands as in 'Bash(pytest:*)'", "RULE")
    ] = ()
    ask: Annotated[Texts, Setting(ACCESS, "always ask, as in 'Bash(git push:*)'", "RULE")] = ()
    deny: Annotated[Texts, Setting(ACCESS, "always refuse, as in 'Read(.env)'", "RULE")] = ()
    trust: Annotated[
        bool, Setting(ACCESS, "for this run, trust the allow rules, hooks and servers in Claude Code's files")
    ] = False

    mcp_servers: dict[str, McpServer] = {}
    no_bifrost: Annotated[bool, Setting(TOOLS, "do not attach Bifrost")] = False
    web: WebSettings = WebSettings()
    no_web: Annotated[bool, Setting(TOOLS, "remove web_fetch and web_search")] = False
    keep_background: Annotated[
        bool, Setting(TOOLS, "leave running background commands when a session closes")
    ] = False

    agents_dir: Annotated[Texts, Setting(AGENTS, "a folder of agents that win over all others", "DIR")] = ()
    plugin_dir: Annotated[Texts, Setting(AGENTS, "a plugin to load", "DIR")] = ()
    no_bundled_agents: Annotated[bool, Setting(AGENTS)] = False
    no_project_files: Annotated[
        bool, Setting(AGENTS, "ignore the workspace's agents, skills and AGENTS.md")
    ] = False

    max_parallel: Annotated[
        int, msgspec.Meta(ge=1, le=32), Setting(LANES, "reads and lanes in flight, 1 to 32 (default 6)")
    ] = 6
    lane_controls: Annotated[
        bool, Setting(LANES, "show lanes live, and let each be cancelled or narrowed")
    ] = False
    lane_timeout_secs: Annotated[TimeLimit, Setting(LANES, "a deadline for every lane")] = 0
    lane_token_budget: Annotated[Count, Setting(LANES, "input plus output tokens for every lane")] = 0
    worktree_lanes: Annotated[bool, Setting(LANES, "offer lanes that edit private copies in parallel")] = (
        False
    )

    sandbox: Annotated[bool, Setting(CHECKS, "confine commands (Linux, with bubblewrap)")] = False
    sandbox_write: Annotated[Texts, Setting(CHECKS, "another directory that they may write", "DIR")] = ()
    sandbox_hide: Annotated[Texts, Setting(CHECKS, "another path that they may not read", "PATH")] = ()
    sandbox_host: Annotated[
        Texts, Setting(CHECKS, "a host that they may reach, such as *.example.org", "HOST[:PORT]")
    ] = ()
    sandbox_port: Annotated[
        tuple[Port, ...], Setting(CHECKS, "a port of theirs to publish on this machine's loopback")
    ] = ()
    check: Annotated[str | None, Setting(CHECKS, "work is done only once this passes", "COMMAND")] = None
    check_timeout_secs: Annotated[Seconds, Setting(CHECKS, "then it fails (default 600)")] = 600
    check_retries: Annotated[Count, Setting(CHECKS, "run a failed check again (default 0)")] = 0
    max_checks: Annotated[
        Count, Setting(CHECKS, "checks that run at once (default 0: up to --max-parallel)")
    ] = 0
    repairs: Annotated[Count, Setting(CHECKS, "times that a change goes back to its lane (default 3)")] = 3
    attempts: Annotated[
        int,
        msgspec.Meta(ge=1, le=MAX_ATTEMPTS),
        Setting(CHECKS, "try each prompt up to 6 times at once; the first to pass lands"),
    ] = 1

    no_store: Annotated[bool, Setting(SESSIONS, "do not store sessions", cli_only=True)] = False
    no_undo: Annotated[bool, Setting(SESSIONS, "take no snapshots, so that /undo and /diff are off")] = False
    max_sessions: Annotated[Positive, Setting(SESSIONS, "sessions open at once (default 2000)")] = 2000
    trace_jsonl: Annotated[
        str | None, Setting(SESSIONS, "append a trace, as ANVIL_TRACE_JSONL does", "FILE", env=True)
    ] = None

    output_format: Annotated[
        Literal["text", "json", "stream-json"],
        Setting(ONE_PROMPT, "text, json or stream-json", "FORMAT", cli_only=True),
    ] = "text"
    response_schema: Annotated[
        str | None, Setting(ONE_PROMPT, "a JSON Schema that the answer must fit", "FILE", cli_only=True)
    ] = None
    timeout_secs: Annotated[
        TimeLimit, Setting(ONE_PROMPT, "cancel the prompt after this long", cli_only=True)
    ] = 0

    @property
    def resumes_lanes(self) -> bool:
        return self.worktree_lanes or self.lane_controls


SETTINGS = {
    name: next((note for note in getattr(hint, "__metadata__", ()) if isinstance(note, Setting)), Setting())
    for name, hint in Settings.__annotations__.items()
}
DEFAULTS = Settings()
RUNTIME_OPTIONS = tuple(name for name, setting in SETTINGS.items() if not setting.cli_only)


MAX_CONFIG_BYTES = 256 * 1024

# In the indent, or next to a key.
_NO_BREAK_SPACE = r"^[ -]*+(?:[\w-]++ *+: *+|[\w-]++(?=[\xa0\u202f]:))?[\xa0\u202f]"
_NAMED_ENTRIES: dict[str, type[Section]] = {
    "providers": ProviderSettings,
    "prices": PriceSettings,
    "mcp_servers": McpServer,
}
_MODES = {mode.lower(): mode for mode in get_args(PermissionMode)}
_WORDS_FOR_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}  # YAML 1.2 reads them as text.


def load_settings(arguments: Mapping[str, object], environ: Mapping[str, str], file: Path | None) -> Settings:
    """Merge the sources, in which None means not set. Each is checked alone, so an error can name it."""
    values = _check(_read(file), file.parent, ConfigError, f"{file}: ") if file else {}
    for key, setting in SETTINGS.items():
        variable = f"ANVIL_{key.upper()}"
        if setting.env and (text := environ.get(variable, "").strip()):
            values |= _check({key: text}, Path(), ConfigError, f"{variable}: ")
    given = _check(arguments, Path(), UsageError, "")
    for key in {"deny", "ask", "sandbox_hide"} & values.keys() & given.keys():  # A flag lifts no restriction.
        given[key] = tuple(dict.fromkeys((*values[key], *given[key])))
    settings = Settings(**values | given)
    if not settings.sandbox and (given.get("sandbox_host") or given.get("sandbox_port")):
        raise UsageError(
            "--sandbox-host and --sandbox-port need --sandbox, or commands would run unconfined."
        )
    return settings


def _read(file: Path) -> dict[str, object]:
    if not os.path.lexists(file):
        if os.path.lexists(misnamed := file.with_suffix(".yml")):
            raise ConfigError(f"{misnamed} is not read. Rename it to {file.name}.")
        return {}
    try:
        if not file.is_file() or file.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it must be a regular file of at most {MAX_CONFIG_BYTES // 1024} KiB")
        text = file.read_text(encoding="utf-8-sig")
        if odd := re.search(_NO_BREAK_SPACE, text, re.MULTILINE):  # YAML would take it as part of a word.
            line = text.count("\n", 0, odd.start()) + 1
            raise ValueError(f"line {line}: it has a no-break space. Type an ordinary space in its place.")
        document = load_yaml(text)
    except UnicodeError:
        raise ConfigError(f"{file}: it is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{file}: {error}") from None
    if not isinstance(document, dict | None):
        raise ConfigError(f"{file}: it must hold lines of the form `key: value`.")
    values: dict[str, object] = {}
    for written, value in (document or {}).items():
        key = str(written).strip("-").lower().replace("-", "_").replace("default_model", "model")
        if key in values:
            raise ConfigError(f"{file}: {key} is set twice.")
        values[key] = value
    return values


def _check(values: Mapping[str, object], base: Path, error: type[AnvilError], where: str) -> dict[str, Any]:
    """Return the values in the types of their settings. Relative paths start from ``base``."""
    tidy = {key: _tidy(key, value, base) for key, value in values.items() if value is not None}

    def convert(value: object, shape: type[Section], place: str = "") -> Section:
        try:
            return msgspec.convert(value, shape, strict=False)
        except msgspec.ValidationError as problem:
            raise error(where + _reword(str(problem), shape, place)) from None

    for key, shape in _NAMED_ENTRIES.items():  # One by one, since msgspec's errors do not name the entry.
        if isinstance(entries := tidy.get(key), Mapping):
            for name, entry in entries.items():
                convert(entry, shape, f"{key}.{name}")
    settings = convert(tidy, Settings)
    return {key: getattr(settings, key) for key in tidy}


def _tidy(key: str, value: Any, base: Path) -> object:
    """Accept the forms that people write for the same thing."""
    default = getattr(DEFAULTS, key) if key in SETTINGS else None
    is_port = key == "sandbox_port" and isinstance(value, int)
    if is_port or (isinstance(default, tuple) and isinstance(value, str | os.PathLike)):
        value = [value]
    if key in SETTINGS and SETTINGS[key].is_path:
        is_list = isinstance(value, list | tuple)
        return [_absolute(item, base) for item in value] if is_list else _absolute(value, base)
    if key == "permission_mode" and isinstance(value, str):
        return _MODES.get(re.sub("[-_]", "", value.lower()), value)
    if key in ("mcp_servers", "providers") and isinstance(value, Mapping):
        return {name: tidy_server(server) for name, server in value.items()}
    if key == "web" and isinstance(value, Mapping):
        return {name: _tidy(name, item, base) for name, item in value.items()}
    if isinstance(default, bool) or key == "allow_private":
        return _WORDS_FOR_BOOLEANS.get(str(value).lower(), value)
    return value


def tidy_server(server: object) -> object:
    """Read an unquoted ``8080`` or ``true`` in a server's ``args``, ``env`` and ``headers`` as text."""

    def as_text(item: object) -> object:
        return str(item).lower() if isinstance(item, int | float) else item

    if not isinstance(server, Mapping):
        return server
    tidy = {key: value for key, value in server.items() if value is not None}
    if isinstance(tidy.get("args"), list):
        tidy["args"] = [as_text(item) for item in tidy["args"]]
    for key in ("env", "headers"):
        if isinstance(tidy.get(key), Mapping):
            tidy[key] = {name: as_text(item) for name, item in tidy[key].items()}
    return tidy


def _absolute(path: object, base: Path) -> object:
    if not isinstance(path, str | os.PathLike):
        return path
    return os.path.abspath(base / os.path.expanduser(path))


def _reword(problem: str, shape: type[Section], outer: str) -> str:
    message, _, inner = problem.partition(" - at `$.")
    inner = inner.rstrip("`")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", message):
        from difflib import get_close_matches

        close = [] if inner else get_close_matches(unknown[1], shape.__struct_fields__, n=1)
        message = f"there is no setting {unknown[1]!r}" + (f". Did you mean {close[0]}?" if close else "")
    if inner == "permission_mode":
        message += f". The modes are {', '.join(_MODES.values())}."
    place = ".".join(filter(None, (outer, inner)))
    return f"{place}: {message}" if place else message
