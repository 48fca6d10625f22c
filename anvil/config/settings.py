"""Every setting, with its type, limits and default. ``loading`` fills them in."""

import os
from typing import Annotated, Literal

import msgspec

from anvil.core.tool import PermissionMode as PermissionMode

StrPath = str | os.PathLike[str]
Api = Literal["openai", "anthropic", "responses"]

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(gt=0)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
TimeLimit = Annotated[float, msgspec.Meta(ge=0, le=1e9)]  # Seconds, or 0 for none.
Dollars = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A misspelt key is an error, since ignoring it could drop a limit."""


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
    from_environment: bool = False  # As ANVIL_ and its name in capitals.
    is_path: bool = False  # A relative one starts from the config's folder.
    cli_only: bool = False  # ``Runtime`` does not take it.


ONE_PROMPT = "one prompt"
MAX_ATTEMPTS = 6


class Settings(Section, frozen=True, kw_only=True):
    """The one list of settings. Flags, environment variables and the keywords of ``Runtime`` come from it."""

    model: Annotated[
        str | None,
        Setting(
            "model",
            "also a provider alone, such as local",
            "PROVIDER::NAME",
            ("--default-model",),
            from_environment=True,
        ),
    ] = None
    reasoning_effort: Annotated[str | None, Setting("model", metavar="LEVEL")] = None
    context_window: Annotated[Positive | None, Setting("model", metavar="TOKENS")] = None
    instructions: Annotated[
        str | None, Setting("model", "add this text, or that of @FILE, to the system prompt", "TEXT")
    ] = None
    cache_ttl: Annotated[
        Literal["5m", "1h"], Setting("model", "how long Claude keeps its cache: 5m (default) or 1h", "TTL")
    ] = "5m"
    model_aliases: dict[str, str] = {}
    providers: dict[str, ProviderSettings] = {}
    prices: dict[str, PriceSettings] = {}
    max_cost_usd: Annotated[
        Dollars, Setting("model", "dollars for each prompt, lanes included (default 0: no limit)")
    ] = 0
    max_turns: Annotated[
        Count, Setting("model", "model requests for each prompt (default 0: no limit)", from_environment=True)
    ] = 0
    max_repeats: Annotated[
        Count,
        Setting("model", "repeated calls with no new result (default 0: no limit)", from_environment=True),
    ] = 0
    llm_idle_timeout_secs: Annotated[
        Seconds, Setting("model", "wait for a reply to start (default 300)", from_environment=True)
    ] = 300
    llm_stall_timeout_secs: Annotated[
        Seconds, Setting("model", "wait between its chunks (default 60)", from_environment=True)
    ] = 60
    llm_retries: Annotated[
        Count, Setting("model", "further attempts after a passing failure (default 3)", from_environment=True)
    ] = 3

    cwd: Annotated[
        str | None,
        Setting("access", "the directory for -p and the listings", "DIR", is_path=True, cli_only=True),
    ] = None
    add_dir: Annotated[
        tuple[str, ...], Setting("access", "another directory that tools may use", "DIR", is_path=True)
    ] = ()
    permission_mode: Annotated[
        PermissionMode | None,
        Setting("access", "default, acceptEdits, plan, readOnly or bypassPermissions", "MODE"),
    ] = None
    allow: Annotated[
        tuple[str, ...], Setting("access", "approve a tool, or commands as in 'Bash(pytest:*)'", "RULE")
    ] = ()
    ask: Annotated[tuple[str, ...], Setting("access", "always ask, as in 'Bash(git push:*)'", "RULE")] = ()
    deny: Annotated[tuple[str, ...], Setting("access", "always refuse, as in 'Read(.env)'", "RULE")] = ()
    trust: Annotated[
        bool,
        Setting("access", "for this run, trust the allow rules, hooks and servers in Claude Code's files"),
    ] = False

    mcp_servers: dict[str, McpServer] = {}
    no_bifrost: Annotated[bool, Setting("tools", "do not attach Bifrost")] = False
    web: WebSettings = WebSettings()
    no_web: Annotated[bool, Setting("tools", "remove web_fetch and web_search")] = False
    keep_background: Annotated[
        bool, Setting("tools", "leave running background commands when a session closes")
    ] = False

    agents_dir: Annotated[
        tuple[str, ...], Setting("agents", "a folder of agents that win over all others", "DIR", is_path=True)
    ] = ()
    plugin_dir: Annotated[tuple[str, ...], Setting("agents", "a plugin to load", "DIR", is_path=True)] = ()
    no_bundled_agents: Annotated[bool, Setting("agents")] = False
    no_project_files: Annotated[
        bool, Setting("agents", "ignore the workspace's agents, skills and AGENTS.md")
    ] = False

    max_parallel: Annotated[
        int, msgspec.Meta(ge=1, le=32), Setting("lanes", "reads and lanes in flight, 1 to 32 (default 6)")
    ] = 6
    lane_controls: Annotated[
        bool, Setting("lanes", "show lanes live, and let each be cancelled or narrowed")
    ] = False
    lane_timeout_secs: Annotated[TimeLimit, Setting("lanes", "a deadline for every lane")] = 0
    lane_token_budget: Annotated[Count, Setting("lanes", "input plus output tokens for every lane")] = 0
    worktree_lanes: Annotated[bool, Setting("lanes", "offer lanes that edit private copies in parallel")] = (
        False
    )

    sandbox: Annotated[bool, Setting("sandbox and checks", "confine commands (Linux, with bubblewrap)")] = (
        False
    )
    sandbox_write: Annotated[
        tuple[str, ...],
        Setting("sandbox and checks", "another directory that they may write", "DIR", is_path=True),
    ] = ()
    sandbox_hide: Annotated[
        tuple[str, ...],
        Setting("sandbox and checks", "another path that they may not read", "PATH", is_path=True),
    ] = ()
    sandbox_host: Annotated[
        tuple[str, ...],
        Setting("sandbox and checks", "a host that they may reach, such as *.example.org", "HOST[:PORT]"),
    ] = ()
    sandbox_port: Annotated[
        tuple[Annotated[int, msgspec.Meta(ge=1, le=65535)], ...],
        Setting("sandbox and checks", "a port of theirs to publish on this machine's loopback"),
    ] = ()
    check: Annotated[
        str | None, Setting("sandbox and checks", "work is done only once this passes", "COMMAND")
    ] = None
    check_timeout_secs: Annotated[Seconds, Setting("sandbox and checks", "then it fails (default 600)")] = 600
    check_retries: Annotated[Count, Setting("sandbox and checks", "run a failed check again (default 0)")] = 0
    max_checks: Annotated[
        Count, Setting("sandbox and checks", "checks that run at once (default 0: up to --max-parallel)")
    ] = 0
    repairs: Annotated[
        Count, Setting("sandbox and checks", "times that a change goes back to its lane (default 3)")
    ] = 3
    attempts: Annotated[
        int,
        msgspec.Meta(ge=1, le=MAX_ATTEMPTS),
        Setting("sandbox and checks", "try each prompt up to 6 times at once; the first to pass lands"),
    ] = 1

    no_store: Annotated[bool, Setting("sessions", "do not store sessions", cli_only=True)] = False
    no_undo: Annotated[bool, Setting("sessions", "take no snapshots, so that /undo and /diff are off")] = (
        False
    )
    max_sessions: Annotated[Positive, Setting("sessions", "sessions open at once (default 2000)")] = 2000
    trace_jsonl: Annotated[
        str | None,
        Setting(
            "sessions",
            "append a trace, as ANVIL_TRACE_JSONL does",
            "FILE",
            from_environment=True,
            is_path=True,
        ),
    ] = None

    output_format: Annotated[
        Literal["text", "json", "stream-json"],
        Setting(ONE_PROMPT, "text, json or stream-json", "FORMAT", cli_only=True),
    ] = "text"
    response_schema: Annotated[
        str | None,
        Setting(ONE_PROMPT, "a JSON Schema that the answer must fit", "FILE", is_path=True, cli_only=True),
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
