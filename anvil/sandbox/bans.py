"""What the commands of one session may not read or write, by the defaults, the settings and the rules."""

from __future__ import annotations

import contextlib
import math
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.config.app_dirs import home_folder
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.held import is_held, unheld
from anvil.core.redaction import Redactor, looks_secret, secrets_in
from anvil.locks import acquired
from anvil.permissions.rules import PathPatterns
from anvil.sandbox.guards import Ban, GuardFinder, Guards, guard_at
from anvil.workspace.git import Git, wholly_ignored
from anvil.workspace.workspace import PATHS, Workspace, is_protected_name

MAX_LEARNED_BYTES = 1 << 16

_IN_HOME = """
    .ssh .gnupg .netrc .git-credentials .pgpass .my.cnf .password-store .pki .vault-token
    .aws .azure .kube .docker .oci .terraform.d/credentials.tfrc.json .s3cfg .boto
    .npmrc .pypirc .cargo/credentials .cargo/credentials.toml .gem/credentials .m2/settings.xml
    .gradle/gradle.properties .huggingface/token .kaggle .claude.json .claude/.credentials.json .codex .gemini
    .mozilla .thunderbird
"""
_IN_XDG_FOLDERS = {
    ("XDG_CONFIG_HOME", ".config"): """
        gh hub glab-cli git/credentials gcloud doctl rclone sops op github-copilot containers/auth.json
        pypoetry/auth.toml google-chrome chromium BraveSoftware microsoft-edge
    """,
    ("XDG_DATA_HOME", ".local/share"): "keyrings kwalletd python_keyring uv/credentials",
    ("XDG_CACHE_HOME", ".cache"): "huggingface/token huggingface/stored_tokens",
}
_OF_THE_SYSTEM = "/etc/shadow /etc/shadow- /etc/gshadow /etc/gshadow- /etc/ssh /etc/ssl/private"
_NAMING_A_FILE = """
    GOOGLE_APPLICATION_CREDENTIALS AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE KUBECONFIG
    GNUPGHOME DOCKER_CONFIG GH_CONFIG_DIR NETRC PGPASSFILE HF_TOKEN_PATH
"""

# They lead to what the sandbox does not have: the desktop, the network, and the host's temporary folders.
_USELESS = re.compile(
    r"DISPLAY|WAYLAND_DISPLAY|DBUS_\w+|XDG_RUNTIME_DIR|TMP|TEMP|TMPDIR|(NPM_CONFIG_)?(HTTPS?_|ALL_|NO_?)?PROXY",
    re.IGNORECASE,
)
_NONE, _BOTH = Ban(0), Ban.READ | Ban.WRITE


class Bans:
    """Any thread may use it. A path that a rule would ask about is banned too, since a mount cannot ask."""

    def __init__(self, workspace: Workspace, write: Sequence[Path], hide: Sequence[Path]) -> None:
        self._workspace = workspace
        self.redact = workspace.redact
        self._write = write
        secrets = [place for place in secret_places(workspace.environ) if place not in write]
        self._always = {os.path.realpath(path) for path in (*secrets, *workspace.private, *hide)}
        self._lock = threading.Lock()
        self._finder: GuardFinder | None = None
        self._reads = self._edits = PathPatterns()
        self._fixed: dict[str, Ban] = {}
        self._learned: Guards = {}

    def current(self, token: CancelToken) -> Guards:
        """Every banned path that exists. Raises ``CancelledError``."""
        with acquired(self._lock, token):
            found = self._finder_for_the_rules(token).refresh(token)
            if self._reads:  # Git's history may still show such a file.
                news = (path for path, guard in found.items() if self._learned.get(path) != guard)
                learn_secrets(filter(self._reads.match, news), self.redact)
                self._learned = found
            # Hooks run them.
            scripts = {os.path.realpath(path): Ban.WRITE for path in self._workspace.scripts}
            bans = {path: ban for path, ban in scripts.items() if path not in found} | self._fixed
            fixed = {path: guard for path, ban in bans.items() if (guard := guard_at(path, ban))}
        guards = found | fixed
        for path, guard in list(guards.items()):  # A mount goes on what a symlink leads to.
            if guard.link is not None and (target := guard_at(real := os.path.realpath(path), guard.ban)):
                guards.setdefault(real, replace(target, through=path))
        return guards

    def _ban_of(self, path: str, is_folder: bool) -> Ban:
        if unheld(path) in self._always:
            return _BOTH
        if is_held(path):
            return Ban.WRITE | self._ban_of(unheld(path), is_folder)
        names = path.rsplit("/", 2)[-2:]
        is_protected = is_protected_name(names) and (names[0] not in PATHS or is_protected_name(names[1:]))
        ban = Ban.WRITE if is_protected else _NONE
        spellings = (path, f"{path}/\x01") if is_folder else (path,)  # A rule may cover all that is in it.
        if self._reads.match_any(spellings):
            ban |= Ban.READ
        return ban | Ban.WRITE if self._edits.match_any(spellings) else ban

    def _finder_for_the_rules(self, token: CancelToken) -> GuardFinder:
        workspace, rules = self._workspace, self._workspace.rules
        reads = (*rules.deny.reads.patterns, *rules.ask.reads.patterns)
        edits = (*rules.deny.edits.patterns, *rules.ask.edits.patterns)
        if self._finder and (reads, edits) == (self._reads.patterns, self._edits.patterns):
            return self._finder
        self._finder, self._reads, self._edits = None, PathPatterns(reads), PathPatterns(edits)
        deep = [str(folder) for folder in (workspace.cwd, *workspace.additional)]
        shallow = list(map(str, self._write))
        finder = GuardFinder(deep, shallow, self._ban_of, self._ignored, searches_ignored=bool(reads))
        self._fixed = dict.fromkeys(map(str, workspace.protected_links()), Ban.WRITE)
        self._fixed |= {folder: ban for folder in deep if (ban := self._ban_of_top(folder))}
        for start, depth in self._starts():
            if Ban.READ in (ban := self._ban_of(start, os.path.isdir(start) or depth > 0)):
                self._fixed[start] = ban
            elif depth and not any(Path(start).is_relative_to(folder) for folder in deep):
                finder.search([start], token, depth)
        self._fixed |= dict.fromkeys(self._always, _BOTH)
        self._finder = finder
        return finder

    def _ban_of_top(self, folder: str) -> Ban:
        is_banned = self._edits.match(f"{folder}/\x01") or self._workspace.is_protected(Path(folder))
        return Ban.WRITE if is_banned else _NONE

    def _starts(self) -> Iterator[tuple[str, float]]:
        """For each rule about reading: its path up to the first wildcard, and how deep it reaches there."""
        for pattern in self._reads.patterns:
            names = pattern.glob.split("/") if pattern.glob else []
            plain = next((n for n, name in enumerate(names) if re.search(r"[*?\[{\\]", name)), len(names))
            depth = math.inf if "**" in pattern.glob else len(names) - plain
            yield str(Path(pattern.folder, *names[:plain])), depth

    def _ignored(self, folders: list[str], token: CancelToken) -> list[str]:
        root = self._workspace.root
        inside = [folder for folder in folders if folder.startswith(f"{root}/")]
        if inside and os.path.lexists(root / ".git"):
            with contextlib.suppress(ToolError):  # Without Git's help, every folder is watched.
                return wholly_ignored(Git(root, self._workspace.runner, token), inside)
        return []


def learn_secrets(paths: Iterable[str], redact: Redactor) -> None:
    """Redact the secret settings in these files, and each line that is one long word, as a key's are."""
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            text = file.read(MAX_LEARNED_BYTES)
            settings = re.findall(
                r"""(?m)^\W*(?:export )?([\w.-]+)["']? *[=:] *["']?(.*?)["']?,?\s*$""", text
            )
            redact.learn([*secrets_in(dict(settings)), *re.findall(r"(?m)^[\w+/-]{16,}=*$", text)])


def xdg_folder(environ: Mapping[str, str], variable: str, usual: str) -> Path:
    return Path(environ.get(variable) or Path(environ.get("HOME") or home_folder() or "/", usual))


def secret_places(environ: Mapping[str, str]) -> list[Path]:
    """They need not exist."""
    places = [Path(environ.get("HOME") or home_folder() or "/", name) for name in _IN_HOME.split()]
    for folder, names in _IN_XDG_FOLDERS.items():
        places += [xdg_folder(environ, *folder) / name for name in names.split()]
    named = (name for variable in _NAMING_A_FILE.split() for name in environ.get(variable, "").split(":"))
    return places + [Path(name) for name in (*_OF_THE_SYSTEM.split(), *named) if name.startswith("/")]


def without_secrets(environ: Mapping[str, str]) -> dict[str, str]:
    kept = {
        name: value
        for name, value in environ.items()
        if not (_USELESS.fullmatch(name) or looks_secret(name, value))
    }
    for name in environ.keys() - kept.keys():
        if name.startswith("GIT_CONFIG_VALUE_"):  # Git fails on a gap in these.
            kept[name] = ""
    return kept
