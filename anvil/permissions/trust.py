"""What of Claude Code's files is in force. Deny and ask rules apply at once; all else needs the user's trust.

Trust is for one content of a file, and of the scripts that it runs, since a pull can change those.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from anvil.permissions.shell_programs import flattened
from anvil.permissions.written_rules import parse_rules

MAX_HASHED_BYTES = 4 << 20

_VARIABLE = r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}"
_INTERPRETER = r"(?:python|pypy|node|deno|bun|tsx|ts-node|ruby|perl|php|lua|pwsh|source|\.|\w{0,2}sh)[\d.]*"


class Grant(msgspec.Struct, frozen=True):
    """The allow rules, hooks and servers of the file at ``path``, one in each of ``items``.

    ``digest`` stands for exactly that content, and for the scripts that it runs.
    """

    path: str
    items: tuple[str, ...]
    digest: str
    trusted: bool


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
    """Sorts the ``files`` and ``commands`` of one scan, for a project at ``root``, into what is in force."""

    def __init__(
        self,
        files: Sequence[TeamFile],
        commands: Sequence[CommandFile],
        root: str,
        environ: Mapping[str, str],  # Fills in the servers' variables.
        trusts: Callable[[str, str], bool],  # Takes a path and a digest.
    ) -> None:
        self._root, self._environ, self._trusts = root, environ, trusts
        self.rules: list[WrittenRule] = []
        self.hooks: list[ActiveHook] = []
        self.servers: dict[str, tuple[McpServer, str]] = {}  # With the path of each one's file.
        self.command_rules: dict[str, list[WrittenRule]] = {}  # By the command's path.
        self.scripts: set[str] = set()  # Those that trusted hooks and servers run.
        self.program_folders: list[str] = []  # The ``bin`` folders of plugins.
        self.grants: list[Grant] = []
        self.problems: list[Diagnostic] = []
        self.switched_off: list[Diagnostic] = []
        self.faults: dict[str, str] = {}  # By path: why that file's deny and ask rules cannot all be read.
        hooks_off = [file.owner for file in files if file.contents.disables_hooks]
        servers_off = {name for file in files for name in file.contents.disabled_servers}
        for file in files:
            self._add_file(file, hooks_off, servers_off)
        for command in commands:
            self._add_command(command)

    def _add_file(self, file: TeamFile, hooks_off: list[Owner], servers_off: set[str]) -> None:
        origin, contents = origin_of(file.path, file.owner, self._root), file.contents
        if contents.fault:
            self.faults[file.path] = contents.fault
        rules = self._parse(contents.rules, origin, file.path, contents.source)
        allowed = [rule for rule in rules if rule.effect == "allow"]
        self.rules += (rule for rule in rules if rule.effect != "allow")
        hooks = list(self._hooks_of(file, origin, hooks_off))
        servers = dict(self._servers_of(file, servers_off))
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
            *(f"program {name} on PATH" for name in contents.programs),
        ]
        content = ([each.hook for each in hooks], servers, sorted(scripts.values()), *options)
        if items and self._grant(file.path, items, content):
            self.program_folders += [file.path] if contents.programs else []
            self.rules += allowed
            self.hooks += hooks
            self.scripts.update(scripts)
            self.servers |= {name: (self._expanded(s, file), file.path) for name, s in servers.items()}

    def _add_command(self, command: CommandFile) -> None:
        origin, path = Origin(f"/{command.name}", self._root), command.path
        self.command_rules[path] = self._parse((("deny", text) for text in command.denied), origin, path)
        filled = (command.owner.fill(text, self._root) for text in command.allowed)
        # A read needs no approval, so a file that lists only those has nothing to be trusted with.
        allowed = [r for r in self._parse((("allow", text) for text in filled), origin, path) if r.widens]
        items = [f"allow {rule.text} while /{command.name} runs" for rule in allowed]
        if items and self._grant(path, items, command.body):
            self.command_rules[path] += allowed

    def _grant(self, path: str, items: list[str], content: object) -> bool:
        """Note what a file would be trusted with, and tell whether it is."""
        path, shown = encodable(path), tuple(map(encodable, items))
        digest = hashlib.sha256(msgspec.json.encode((shown, content))).hexdigest()
        self.grants.append(Grant(path, shown, digest, self._trusts(path, digest)))
        return self.grants[-1].trusted

    def _parse(
        self, entries: Iterable[tuple[RuleEffect, str]], origin: Origin, path: str, source: str = ""
    ) -> list[WrittenRule]:
        rules = []
        for effect, text in entries:
            try:
                rules += parse_rules(effect, text, origin)
            except ValueError as error:
                if effect != "allow":
                    self.faults[path] = f"at line {line_of(source, text)}, {error}" if source else str(error)
                self._warn(path, f"a rule is skipped: {error}")
        return rules

    def _warn(self, path: str, caveat: str) -> None:
        self.problems.append(Diagnostic(path, f"loaded, but {caveat}"))

    def _hooks_of(self, file: TeamFile, origin: Origin, switched_off_by: list[Owner]) -> Iterator[ActiveHook]:
        """Yield a file's hooks. A project can switch off its own, but not those that guard the user."""
        if file.contents.hooks and any(by.is_user or file.owner.is_project for by in switched_off_by):
            self.switched_off.append(Diagnostic(file.path, "disableAllHooks switches its hooks off"))
            return
        for hook in file.contents.hooks:
            try:
                parse_rules("ask", hook.condition, origin)
            except ValueError as error:
                self._warn(file.path, f"the condition of a hook is no rule: {error}")
                if hook.event != "PreToolUse":
                    continue
                hook = replace(hook, condition="", fault=str(error))
            scripts = self._pinned(hook.command_line, file.owner)
            yield ActiveHook(hook, file.path, file.owner, scripts, file.is_agent)

    def _servers_of(self, file: TeamFile, switched_off: set[str]) -> Iterator[tuple[str, McpServer]]:
        for name, server in file.contents.servers.items():
            if name in switched_off:
                note = f"disabledMcpjsonServers switches the server {name!r} off"
                self.switched_off.append(Diagnostic(file.path, note))
            else:
                yield f"plugin_{file.owner.plugin}_{name}" if file.owner.plugin else name, server

    def _pinned(self, command: str, owner: Owner) -> dict[str, str]:
        variables = {"HOME": self._environ.get("HOME", "~"), **owner.variables(self._root)}
        cwd, top = (owner.folder, self._root) if owner.is_project else ("/nonexistent", owner.folder)
        return pinned_scripts(command, variables, cwd, top)

    def _expanded(self, server: McpServer, file: TeamFile) -> McpServer:
        own = file.owner.variables(self._root, secrets=True)
        variables = {**self._environ, **own}

        def value(found: re.Match[str]) -> str:
            if found[1] not in variables and found[2] is None:
                self._warn(file.path, f"{found[0]} is not set, so it stays as written")
                return found[0]
            return variables.get(found[1]) or found[2] or ""

        def expand(text: str) -> str:
            return re.sub(_VARIABLE, value, text)

        oauth = {name: expand(text) for name, text in _oauth_of(server).items()}
        if not oauth.get("client_id"):
            oauth.pop("client_secret_env", None)  # A default may have left the id empty.
        return replace(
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
    limits = (f" {word} {text}" for word, text in (("for", hook.matcher), ("if", hook.condition)) if text)
    return f"{hook.event}{''.join(limits)}: {hook.command_line}"


def describe_server(server: McpServer) -> str:
    """Spell out a whole server, since a variable or a header can run code or give a secret away."""
    if server.url:
        oauth = (f"[oauth.{name}: {text}]" for name, text in _oauth_of(server).items())
        return " ".join([server.url, *(f"[{name}: {text}]" for name, text in server.headers.items()), *oauth])
    assigned = (f"{name}={shlex.quote(text)}" for name, text in server.env.items())
    return " ".join([*assigned, shlex.join([server.command or "", *server.args])])


def _oauth_of(server: McpServer) -> dict[str, str]:
    keys = msgspec.structs.asdict(server.oauth) if server.oauth else {}
    return {name: text for name, text in keys.items() if text}


class TrustStore(msgspec.Struct):
    """The files that the user trusts. Each is a file named for its path and content, so it needs no lock."""

    home: Path

    def holds(self, path: str, digest: str) -> bool:
        return os.path.isfile(self.home / f"{_key(path)}-{digest}")

    def add(self, path: str, digest: str) -> None:
        """Trust one content of a file, in place of what it held before."""
        self.forget(lambda trusted: trusted == path, f"{_key(path)}-*")
        try:
            for level in (self.home.parent, self.home):
                level.mkdir(0o700, parents=True, exist_ok=True)
            (self.home / f"{_key(path)}-{digest}").write_bytes(os.fsencode(path))
        except OSError as error:
            raise StoreError(f"The trust could not be saved: {error}") from None

    def forget(self, is_meant: Callable[[str], bool], pattern: str = "*") -> list[str]:
        """Withdraw the trust in some files, and return their paths."""
        forgotten = []
        try:
            for entry in self.home.glob(pattern):
                with contextlib.suppress(FileNotFoundError):
                    if is_meant(path := os.fsdecode(entry.read_bytes())):
                        entry.unlink()
                        forgotten.append(path)
        except OSError as error:
            raise StoreError(f"The trust could not be withdrawn: {error}") from None
        return sorted(forgotten)


def _key(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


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
    """Hash a script. A large file is a program that was built or installed, so its size and time will do."""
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
    for name, *arguments in reversed(flattened(parse(command)).parts):  # As they are written.
        operands = [each.value for each in arguments if each.value != "run" and each.value[:1] != "-"]
        if "/" in name.value or re.search(r"\.(?:py|[cm]?[jt]s)$", name.value):
            words.append((name.value, False))
        is_interpreter = re.fullmatch(_INTERPRETER, program(name))
        if name.value == "cd":
            words += ((folder, True) for folder in operands[:1])
        elif is_interpreter and arguments and arguments[0].value not in ("-c", "-m", "-p"):
            words += ((script, False) for script in operands[:1])
        elif is_interpreter and not operands:  # As in sh < check.sh.
            words += ((script, False) for script in re.findall(r"(?<!<)<\s*[\"']?([^\s<;&|()\"']+)", command))
    return words
