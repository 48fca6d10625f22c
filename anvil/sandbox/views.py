"""What a command finds in each kind of sandbox: the mounts, and the variables that its toolchains need."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.redaction import looks_secret
from anvil.core.values import Value
from anvil.sandbox.bans import Ban, Guards, home_in, mountable
from anvil.sandbox.mounts import (
    Mount,
    discarding,
    holds_a_mount,
    in_place,
    is_in,
    mount_points,
    overlay_or_read,
)
from anvil.workspace.git import Git
from anvil.workspace.workspace import Workspace

_STAND_INS = Path("/run/caches")  # In the sandbox's memory.
_CERTIFICATES = """
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO PIP_CERT
    CARGO_HTTP_CAINFO
"""
_PROXIES = "http_proxy https_proxy HTTP_PROXY HTTPS_PROXY YARN_HTTP_PROXY YARN_HTTPS_PROXY CARGO_HTTP_PROXY"
# They lead to what the sandbox does not have: the desktop, the network, and the host's temporary folders.
_USELESS = re.compile(
    r"DISPLAY|WAYLAND_DISPLAY|DBUS_\w+|XDG_RUNTIME_DIR|TMP|TEMP|TMPDIR|(NPM_CONFIG_)?(HTTPS?_|ALL_|NO_?)?PROXY",
    re.IGNORECASE,
)
_MAVEN = "maven.repo.local"
_BLANKED = (".m2/settings.xml", ".gradle/gradle.properties")  # Their tools stop if they cannot open them.


class _Cache(Value, frozen=True):
    """A folder that ``variable`` names. ``is_source`` if builds read packages from it, even when offline."""

    variable: str
    usual: str
    is_source: bool = False
    settings: tuple[str, ...] = ()  # What a stand-in must still show of it.


_CACHES = (
    _Cache("XDG_CACHE_HOME", ".cache"),  # Of pip, uv, Yarn, and Go's builds.
    _Cache("npm_config_cache", ".npm"),
    _Cache("pnpm_config_store_dir", ".local/share/pnpm/store"),
    _Cache("GOPATH", "go", is_source=True),
    _Cache("GOMODCACHE", "", is_source=True),
    _Cache("GOCACHE", ""),
    _Cache("PIP_CACHE_DIR", ""),
    _Cache("UV_CACHE_DIR", ""),
    _Cache("CARGO_HOME", ".cargo", is_source=True, settings=("config.toml", "config", "bin")),
    _Cache(_MAVEN, ".m2/repository", is_source=True),
    _Cache("GRADLE_USER_HOME", ".gradle", settings=("init.d", "init.gradle", "init.gradle.kts", "jdks")),
)


class Toolchains:
    """The mounts and variables that give each cache throw-away writes.

    A cache that exists gets an overlay, so that it stays warm. Any other is replaced by an empty stand-in.
    """

    def __init__(self, workspace: Workspace, *, has_overlays: bool, is_online: bool) -> None:
        self._environ = environ = workspace.environ
        self._cwd = workspace.cwd
        self._places: dict[str, Path] = {}
        self._mounts: dict[Path, list[Mount]] = {}
        self._moved: dict[str, Path] = {}
        points = mount_points()
        for cache in _CACHES:
            given = environ.get(cache.variable) or environ.get(cache.variable.upper(), "")
            if not (given or cache.usual) or (given and not os.path.isabs(given)):
                continue
            place = Path(os.path.realpath(given.split(":")[0] or home_in(environ) / cache.usual))
            self._places[cache.variable], exists = place, os.path.isdir(place)
            if exists and has_overlays and not holds_a_mount(place, points):
                self._mounts[place] = [in_place("overlay", place)]
            elif exists and cache.is_source and not is_online:  # An empty one could never be filled.
                self._mounts[place] = [in_place("read", place)]
            else:
                self._moved[cache.variable] = stand_in = _STAND_INS / cache.variable.lower()
                shown = (name for name in cache.settings if os.path.exists(place / name))
                kept = [Mount("read", stand_in / name, ((place / name).resolve(),)) for name in shown]
                self._mounts[place] = [Mount("empty", stand_in), *kept] if kept else []

    def mounts(self, writable: Sequence[Path]) -> list[Mount]:
        """Return the mounts for the caches, and for programs and certificates that ``/tmp`` would hide."""
        caches = [m for place, some in self._mounts.items() if not is_in(place, writable) for m in some]
        needed = (Path(os.path.realpath(path)) for path in self._needed())
        in_tmp = {path for path in needed if Path("/tmp") in path.parents and os.path.exists(path)}
        return [*(in_place("read", path) for path in sorted(in_tmp) if not is_in(path, writable)), *caches]

    def variables(self, env: Mapping[str, str], writable: Sequence[Path], proxy_port: int) -> dict[str, str]:
        """Return the variables to add to a command's. Java ignores ``HOME`` and the usual proxy variables."""
        moved = {name: at for name, at in self._moved.items() if not is_in(self._places[name], writable)}
        places = {name: str(at) for name, at in (self._places | moved).items()}
        added = {each: places[name] for name in moved for each in (name, name.upper()) if each in env}
        always = [name for name in (*moved, "GRADLE_USER_HOME") if name != _MAVEN]
        added |= {name: places[name] for name in always if name in places}
        if store := self._pnpm_store(env, places):
            added |= {"pnpm_config_store_dir": store, "npm_config_store_dir": store}
        added["UV_LINK_MODE"] = env.get("UV_LINK_MODE", "copy")  # Its cache is on another mount.
        added |= dict.fromkeys(_PROXIES.split(), f"http://127.0.0.1:{proxy_port}")
        added |= dict.fromkeys(("no_proxy", "NO_PROXY"), "localhost,127.0.0.1,::1,0.0.0.0")
        java = " ".join(f"-D{s}.proxyHost=127.0.0.1 -D{s}.proxyPort={proxy_port}" for s in ("http", "https"))
        maven = f"{java} -Daether.connector.http.useSystemProperties=true"
        repository = "" if " " in places[_MAVEN] else f"-D{_MAVEN}={places[_MAVEN]}"
        added["MAVEN_OPTS"] = f"{repository} {env.get('MAVEN_OPTS', '')} {maven}"
        return added | {"GRADLE_OPTS": f"{env.get('GRADLE_OPTS', '')} {java}"}

    def _pnpm_store(self, env: Mapping[str, str], places: Mapping[str, str]) -> str | None:
        """Name pnpm's store, which it would put in the workspace. With npm, which warns of it, do not."""
        if "npm_config_store_dir" in env or os.path.exists(self._cwd / "package-lock.json"):
            return None
        is_used = os.path.exists(self._cwd / "package.json") and shutil.which("pnpm", path=env.get("PATH"))
        return places.get("pnpm_config_store_dir") if is_used else None

    def _needed(self) -> Iterator[Path | str]:
        """Yield the certificates, and each folder on ``PATH`` or else the installation that it belongs to."""
        yield sys.prefix
        yield from filter(None, map(self._environ.get, _CERTIFICATES.split()))
        for folder in filter(Path.is_absolute, map(Path, os.get_exec_path(self._environ))):
            is_bin = folder.name == "bin" and len(folder.parts) > 3
            beside = (folder.parent / name for name in ("lib", "libexec", "share"))
            yield folder.parent if is_bin and any(map(os.path.isdir, beside)) else folder


class CopyMounts(Value, frozen=True):
    """A private copy of the session's directory, and what is mounted on it: ``.git``, and ignored folders."""

    folder: Path
    layers: tuple[Mount, ...]


class Views(Value, frozen=True):
    """Makes the mounts of a session's sandboxes. ``blank`` is a file of settings that sets nothing."""

    workspace: Workspace
    write: Sequence[Path]
    toolchains: Toolchains
    blank: Path

    @property
    def writable(self) -> tuple[Path, ...]:
        return self.workspace.cwd, *self.workspace.additional, *self.write

    def session(self, tmp: Path, guards: Guards, token: CancelToken, *, read_only: bool) -> list[Mount]:
        """Show the real workspace. A ``read_only`` view protects no path, so it must go to ``discarding``."""
        writable, git_folders = self.writable, self._git_folders(token)
        mounts = self._common(git_folders, tmp, writable) + [in_place("write", each) for each in writable]
        if read_only:
            mounts += [in_place("write", folder) for folder in git_folders if not is_in(folder, writable)]
        else:
            banned = mountable(guards, Ban.WRITE)
            tops = [path for path in map(Path, sorted(banned)) if banned.isdisjoint(map(str, path.parents))]
            # A linked worktree's Git folders are elsewhere, perhaps in an additional directory.
            mounts += [in_place("read", path) for path in (*git_folders, *tops) if is_in(path, writable)]
        return mounts + self._hidden(guards)

    def trial(self, layer: Path, tmp: Path, guards: Guards) -> list[Mount]:
        """Show the workspace under a layer of changes, and throw all writes away."""
        cwd, mounts = self.workspace.cwd, self.session(tmp, guards, CancelToken(), read_only=True)
        # A writable folder inside the workspace would cover the layer.
        mounts = [each for each in mounts if not (each.kind == "write" and cwd in each.path.parents)]
        changed = Mount("overlay", cwd, (cwd, layer))
        return discarding([changed if mount == in_place("write", cwd) else mount for mount in mounts])

    def copy(self, copy: CopyMounts, tmp: Path, guards: Guards) -> list[Mount]:
        """Show a private copy at the real path. No write reaches the host but those to the copy."""
        cwd, points = self.workspace.cwd, mount_points()
        mounts = self._common((), tmp, (cwd,))
        mounts += [in_place("read", each) for each in self.workspace.additional if not is_in(each, [cwd])]
        mounts += [overlay_or_read(folder, points) for folder in self.write if not is_in(folder, [cwd])]
        mounts.append(Mount("write", cwd, (copy.folder,)))
        for layer in copy.layers:  # The lane may have moved one, or put a symlink in its way.
            place = copy.folder / layer.path.relative_to(cwd) if is_in(layer.path, [cwd]) else layer.path
            if is_in(place, [Path("/run")]) or (os.path.realpath(place) == str(place) and place.exists()):
                mounts.append(layer)
        return mounts + self._hidden(guards)

    def _common(self, git_folders: Sequence[Path], tmp: Path, writable: Sequence[Path]) -> list[Mount]:
        workspace = self.workspace
        mounts = [Mount("empty", Path("/run")), Mount("write", Path("/tmp"), (tmp,))]
        mounts += self.toolchains.mounts(writable)
        # These may lie in /tmp. The interpreter runs the spawner, so no command may change it either.
        python = Path(os.path.realpath(sys.base_prefix))
        needed = dict.fromkeys((workspace.root, *git_folders))
        mounts += [in_place("read", folder) for folder in needed if not is_in(folder, writable)]
        if is_in(python, (*writable, Path("/tmp"))) and python not in writable:
            mounts.append(in_place("read", python))
        if workspace.patches and workspace.patches.is_dir():
            mounts.append(in_place("read", workspace.patches))
            mounts += [Mount("hidden", path) for path in workspace.patches.glob("*/")]  # Of release 0.1.
        return mounts

    def _hidden(self, guards: Guards) -> list[Mount]:
        banned = set(map(Path, mountable(guards, Ban.READ)))
        mounts = [Mount("hidden", path) for path in sorted(banned)]
        for name in _BLANKED:
            file = Path(os.path.realpath(home_in(self.workspace.environ) / name))
            if file in banned and banned.isdisjoint(file.parents) and os.path.isfile(file):
                mounts.append(Mount("read", file, (self.blank,)))
        return mounts

    def _git_folders(self, token: CancelToken) -> list[Path]:
        """Find where the repository is kept, which for a linked worktree or a submodule is not ``.git``."""
        dot_git = self.workspace.root / ".git"
        if dot_git.is_file():
            with contextlib.suppress(ToolError):
                return [Git(dot_git.parent, self.workspace.runner, token).folder("--git-common-dir")]
        return [dot_git.resolve()] if dot_git.is_dir() else []


@functools.lru_cache(4)  # Most commands have the same environment.
def without_secrets(environ: tuple[tuple[str, str], ...]) -> Mapping[str, str]:
    kept = {}
    for name, value in environ:
        if not (_USELESS.fullmatch(name) or looks_secret(name, value)):
            kept[name] = value
        elif name.startswith("GIT_CONFIG_VALUE_"):  # Git fails on a gap in these.
            kept[name] = ""
    return kept
