"""What of Claude Code's files is in force. What narrows always is; what widens or runs needs trust."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from anvil.catalog.definitions import CommandFile
from anvil.catalog.files import Diagnostic, encodable
from anvil.catalog.team_file import Hook, Owner, TeamFile, line_of
from anvil.config.settings import McpServer, OAuthSettings
from anvil.core.errors import StoreError
from anvil.core.tool import RuleEffect
from anvil.core.values import Value
from anvil.permissions.rules import Origin, WrittenRule
from anvil.permissions.shell_parser import parse, program
from anvil.permissions.shell_programs import invocations
from anvil.permissions.written_rules import parse_rules

_VARIABLE = r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}"


class ActiveHook(Value, frozen=True):
    """A trusted hook, the file that it comes from, and the digests that its scripts must still have."""

    hook: Hook
    path: str
    owner: Owner
    scripts: Mapping[str, str] = {}
    is_an_agents: bool = False

    def changed_script(self) -> str | None:

        return next((path for path, digest in self.scripts.items() if script_digest(path) != digest), None)


class TeamSetup:
    """Sorts out the files of one scan for a project at ``root``. ``trusts`` takes a path and a digest.

    ``environ`` fills in the servers' variables. ``scripts`` are those that trusted hooks and servers run.
    """

    def __init__(
        self,
        files: Sequence[TeamFile],
        commands: Sequence[CommandFile],
        root: str,
        environ: Mapping[str, str],
        trusts: Callable[[str, str], bool],
    ) -> None:
        self.rules: list[WrittenRule] = []
        self.hooks: list[ActiveHook] = []
        self.servers: dict[str, tuple[McpServer, str]] = {}  # With the path of each one's file.
        self.command_rules: dict[str, list[WrittenRule]] = {}  # By the command's path.
        self.scripts: set[str] = set()
        self.program_folders: list[str] = []  # The ``bin`` folders of plugins.
        self.grants: list[Grant] = []
        self.problems: list[Diagnostic] = []
        self.switched_off: list[Diagnostic] = []
        self.faults: dict[str, str] = {}  # By path: why that file's deny and ask rules cannot all be read.
        self._root = root
        self._environ = environ
        self._trusts = trusts
        self._hooks_off = [file.owner for file in files if file.contents.disables_hooks]
        self._servers_off = {name for file in files for name in file.contents.disabled_servers}
        for file in files:
            self._add_file(file)
        for command in commands:
            self._add_command(command)

    def _add_file(self, file: TeamFile) -> None:
        origin = origin_of(file.path, file.owner, self._root)
        if file.contents.fault:
            self.faults[file.path] = file.contents.fault
        rules = [
            rule
            for effect, text in file.contents.rules
            for rule in self._parse(effect, text, origin, file.path, file.contents.source)
        ]
        allowed = [rule for rule in rules if rule.effect == "allow"]
        self.rules += (rule for rule in rules if rule.effect != "allow")
        hooks = list(self._hooks_of(file, origin))
        servers = dict(self._servers_of(file))
        scripts = {path: digest for hook in hooks for path, digest in hook.scripts.items()}
        for server in servers.values():
            scripts |= self._pinned(shlex.join([server.command or "", *server.args]), file.owner)
        options = file.owner.options if hooks or servers else ()  # They can say what is run.
        items = [
            *(f"allow {rule.text}" for rule in allowed),
            *(f"hook {describe_hook(each.hook)}" for each in hooks),
            *(f"server {name}: {describe_server(server)}" for name, server in servers.items()),
            *(f"script {path}" for path in scripts),
            *(f"option {each.variable}={'(secret)' if each.is_secret else each.value}" for each in options),
            *(f"program {name} on PATH" for name in file.contents.programs),
        ]
        content = ([each.hook for each in hooks], servers, sorted(scripts.values()), *options)
        if self._grant(file.path, items, content):
            self.program_folders += [file.path] if file.contents.programs else []
            self.rules += allowed
            self.hooks += hooks
            self.scripts.update(scripts)
            self.servers |= {name: (self._expanded(s, file), file.path) for name, s in servers.items()}

    def _add_command(self, command: CommandFile) -> None:
        origin = Origin(f"/{command.name}", self._root)
        rules = [rule for text in command.denied for rule in self._parse("deny", text, origin, command.path)]
        # A read needs no approval, so a file that lists only those has nothing to be trusted with.
        allowed = [
            rule
            for text in command.allowed
            for rule in self._parse("allow", command.owner.fill(text, self._root), origin, command.path)
            if rule.widens
        ]
        items = [f"allow {rule.text} while /{command.name} runs" for rule in allowed]
        self.command_rules[command.path] = rules + allowed * self._grant(command.path, items, command.body)

    def _grant(self, path: str, items: list[str], content: object) -> bool:
        if not items:
            return False
        items = list(map(encodable, items))
        digest = hashlib.sha256(msgspec.json.encode((items, content))).hexdigest()
        self.grants.append(
            Grant(encodable(path), tuple(items), digest, self._trusts(encodable(path), digest))
        )
        return self.grants[-1].trusted

    def _parse(
        self, effect: RuleEffect, text: str, origin: Origin, path: str, source: str = ""
    ) -> list[WrittenRule]:
        try:
            return parse_rules(effect, text, origin)
        except ValueError as error:
            if effect != "allow":
                self.faults[path] = f"at line {line_of(source, text)}, {error}" if source else str(error)
            self._report(path, f"loaded, but a rule is skipped: {error}")
            return []

    def _report(self, path: str, message: str) -> None:
        self.problems.append(Diagnostic(encodable(path), encodable(message)))

    def _hooks_of(self, file: TeamFile, origin: Origin) -> Iterator[ActiveHook]:
        """A project can switch off its own hooks, but not those that guard the user."""
        owner = file.owner
        if file.contents.hooks and any(by.is_user or owner.is_project for by in self._hooks_off):
            self.switched_off.append(
                Diagnostic(encodable(file.path), "disableAllHooks switches its hooks off")
            )
            return
        for hook in file.contents.hooks:
            try:
                parse_rules("ask", hook.condition, origin)
            except ValueError as error:
                self._report(file.path, f"loaded, but the condition of a hook is no rule: {error}")
                if hook.event != "PreToolUse":
                    continue
                hook = replace(hook, condition="", fault=str(error))
            command = hook.command if hook.args is None else shlex.join([hook.command, *hook.args])
            yield ActiveHook(hook, file.path, owner, self._pinned(command, owner), file.is_agent)

    def _servers_of(self, file: TeamFile) -> Iterator[tuple[str, McpServer]]:
        for name, server in file.contents.servers.items():
            if name in self._servers_off:
                note = f"disabledMcpjsonServers switches the server {name!r} off"
                self.switched_off.append(Diagnostic(encodable(file.path), note))
            else:
                yield f"plugin_{file.owner.plugin}_{name}" if file.owner.plugin else name, server

    def _pinned(self, command: str, owner: Owner) -> dict[str, str]:

        variables = {"HOME": self._environ.get("HOME", "~"), **owner.variables(self._root)}
        cwd = owner.folder if owner.is_project else "/nonexistent"
        return pinned_scripts(command, variables, cwd, self._root if owner.is_project else owner.folder)

    def _expanded(self, server: McpServer, file: TeamFile) -> McpServer:
        own = file.owner.variables(self._root, secrets=True)
        variables = {**self._environ, **own}

        def value(found: re.Match[str]) -> str:
            if found[1] not in variables and found[2] is None:
                self._report(file.path, f"loaded, but {found[0]} is not set, so it stays as written")
                return found[0]
            return variables.get(found[1]) or found[2] or ""

        def expand(text: str) -> str:
            return re.sub(_VARIABLE, value, text)

        oauth = {name: expand(text) for name, text in _oauth_of(server).items()}
        if not oauth.get("client_id"):
            oauth.pop("client_secret_env", None)  # A default may have left the id empty.
        return msgspec.structs.replace(
            server,
            oauth=server.oauth and OAuthSettings(**oauth),
            command=server.command and expand(server.command),
            args=tuple(map(expand, server.args)),
            env=own | {name: expand(text) for name, text in server.env.items()},
            url=server.url and expand(server.url),
            headers={name: expand(text) for name, text in server.headers.items()},
        )


def origin_of(path: str, owner: Owner, root: str) -> Origin:
    name = encodable(path.removeprefix(f"{root}/"))
    return Origin(name, root if owner.plugin else owner.folder, owner.folder if owner.is_project else "")


def describe_hook(hook: Hook) -> str:
    command = hook.command if hook.args is None else shlex.join([hook.command, *hook.args])
    limits = "".join(
        f" {word} {text}" for word, text in (("for", hook.matcher), ("if", hook.condition)) if text
    )
    return f"{hook.event}{limits}: {command}"


def describe_server(server: McpServer) -> str:
    """All of it, since a variable or a header can run code or give a secret away."""
    if server.url:
        oauth = (f"[oauth.{name}: {text}]" for name, text in _oauth_of(server).items())
        return " ".join([server.url, *(f"[{name}: {text}]" for name, text in server.headers.items()), *oauth])
    assigned = (f"{name}={shlex.quote(text)}" for name, text in server.env.items())
    return " ".join([*assigned, shlex.join([server.command or "", *server.args])])


def _oauth_of(server: McpServer) -> dict[str, str]:
    keys = msgspec.structs.asdict(server.oauth) if server.oauth else {}
    return {name: text for name, text in keys.items() if text}


class Grant(msgspec.Struct, frozen=True):
    """The allow rules, hooks and servers of the file at ``path``, one in each of ``items``.

    ``digest`` stands for exactly that content, and for the scripts that it runs.
    """

    path: str
    items: tuple[str, ...]
    digest: str
    trusted: bool


class TrustStore:
    """One small file for each trusted file, named for its path and content, so processes need no lock."""

    def __init__(self, home: Path) -> None:
        self._home = home

    def holds(self, path: str, digest: str) -> bool:
        return os.path.isfile(self._home / f"{_key(path)}-{digest}")

    def add(self, path: str, digest: str) -> None:
        """It replaces the trust in what the file held before."""
        self.forget(lambda trusted: trusted == path, f"{_key(path)}-*")
        try:
            for level in (self._home.parent, self._home):
                level.mkdir(0o700, parents=True, exist_ok=True)
            (self._home / f"{_key(path)}-{digest}").write_bytes(os.fsencode(path))
        except OSError as error:
            raise StoreError(f"The trust could not be saved: {error}") from None

    def forget(self, is_meant: Callable[[str], bool], pattern: str = "*") -> list[str]:
        """Returns the paths that are no longer trusted."""
        forgotten = []
        try:
            for entry in self._home.glob(pattern):
                with contextlib.suppress(FileNotFoundError):
                    if is_meant(path := os.fsdecode(entry.read_bytes())):
                        entry.unlink()
                        forgotten.append(path)
        except OSError as error:
            raise StoreError(f"The trust could not be withdrawn: {error}") from None
        return sorted(forgotten)


def _key(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


MAX_HASHED_BYTES = 4 << 20

_INLINE = ("-c", "-m", "-p")
_INTERPRETER = r"(?:python|pypy|node|deno|bun|tsx|ts-node|ruby|perl|php|lua|pwsh|source|\.|\w{0,2}sh)[\d.]*"


def pinned_scripts(command: str, variables: Mapping[str, str], cwd: str, top: str) -> dict[str, str]:
    """The digest of each script below ``top`` that a shell command plainly runs."""
    pinned, folders = {}, [cwd]
    for word, is_folder in _script_words(command):
        path = re.sub(r"\$(\w+)|\$\{(\w+)(?::-[^}]*)?\}", lambda v: variables.get(v[1] or v[2], v[0]), word)
        name = re.sub(r"^~(?=/)", lambda _: variables["HOME"], path)
        places = [os.path.normpath(os.path.join(folder, name)) for folder in reversed(folders)]
        path = next(filter(os.path.lexists, places), places[0])  # A cd may have ended with its subshell.
        if is_folder:
            folders.append(path)
        elif path.startswith(f"{top}/") and "\0" not in path and (digest := script_digest(path)):
            pinned[path] = digest
    return pinned


def script_digest(path: str) -> str | None:
    """A large file is a program that was built or installed, so its size and time stand for it."""
    try:
        if not os.path.isfile(path):
            return None
        if (status := os.stat(path)).st_size > MAX_HASHED_BYTES:
            return f"{status.st_size}-{status.st_mtime_ns}"
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


@functools.lru_cache(1024)
def _script_words(command: str) -> list[tuple[str, bool]]:
    """List the words that name scripts and, marked as true, the folders that ``cd`` goes to."""
    words = []
    for name, *arguments in reversed(invocations(parse(command)).calls):  # As they are written.
        operands = [each.value for each in arguments if each.value != "run" and each.value[:1] != "-"]
        if "/" in name.value or re.search(r"\.(?:py|[cm]?[jt]s)$", name.value):
            words.append((name.value, False))
        if name.value == "cd":
            words += ((folder, True) for folder in operands[:1])
        elif re.fullmatch(_INTERPRETER, program(name)) and arguments and arguments[0].value not in _INLINE:
            words += ((script, False) for script in operands[:1])
        elif re.fullmatch(_INTERPRETER, program(name)) and not operands:  # As in sh < check.sh.
            words += ((script, False) for script in re.findall(r"(?<!<)<\s*[\"']?([^\s<;&|()\"']+)", command))
    return words
