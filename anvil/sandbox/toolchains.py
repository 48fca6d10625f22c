"""What compilers and package managers need in a sandbox: caches that they can write, and the proxy."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from anvil.core.values import Value
from anvil.sandbox.bans import xdg_folder
from anvil.sandbox.mounts import Mount, holds_a_mount, in_place, is_in, mount_points

_STAND_INS = Path("/run/caches")  # In the sandbox's memory.
_CERTIFICATES = """
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO PIP_CERT
    CARGO_HTTP_CAINFO
"""
_PROXIES = "http_proxy https_proxy HTTP_PROXY HTTPS_PROXY YARN_HTTP_PROXY YARN_HTTPS_PROXY CARGO_HTTP_PROXY"
_MAVEN = "maven.repo.local"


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

    def __init__(self, environ: Mapping[str, str], cwd: Path, *, has_overlays: bool, is_online: bool) -> None:
        self._environ, self._cwd = environ, cwd
        self._places: dict[str, Path] = {}
        self._mounts: dict[Path, list[Mount]] = {}
        self._moved: dict[str, Path] = {}
        points = mount_points()
        for cache in _CACHES:
            given = environ.get(cache.variable) or environ.get(cache.variable.upper(), "")
            if not (given or cache.usual) or (given and not os.path.isabs(given)):
                continue
            place = Path(os.path.realpath(given.split(":")[0] or xdg_folder(environ, "", cache.usual)))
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
        in_tmp = {path for path in self._needed() if Path("/tmp") in path.parents and os.path.exists(path)}
        return [*(in_place("read", path) for path in sorted(in_tmp) if not is_in(path, writable)), *caches]

    def blanks(self, blank: Path) -> list[Mount]:
        """Return mounts for the hidden settings of Maven and Gradle, which stop if they cannot open them."""
        files = (
            xdg_folder(self._environ, "", name) for name in (".m2/settings.xml", ".gradle/gradle.properties")
        )
        return [Mount("read", file.resolve(), (blank,)) for file in files if os.path.isfile(file)]

    def variables(self, env: Mapping[str, str], writable: Sequence[Path], proxy_port: int) -> dict[str, str]:
        """Return the variables to add to a command's.

        Java ignores ``HOME`` and the usual ones for a proxy.
        """
        moved = {name: at for name, at in self._moved.items() if not is_in(self._places[name], writable)}
        places = {name: str(at) for name, at in (self._places | moved).items()}
        added = {each: places[name] for name in moved for each in (name, name.upper()) if each in env}
        added |= {
            name: places[name] for name in (*moved, "GRADLE_USER_HOME") if name in places.keys() - {_MAVEN}
        }
        if store := self._pnpm_store(env, places):
            added |= {"pnpm_config_store_dir": store, "npm_config_store_dir": store}
        added["UV_LINK_MODE"] = env.get("UV_LINK_MODE", "copy")  # Its cache is on another mount.
        added |= dict.fromkeys(_PROXIES.split(), f"http://127.0.0.1:{proxy_port}")
        added |= dict.fromkeys(("no_proxy", "NO_PROXY"), "localhost,127.0.0.1,::1,0.0.0.0")
        java = " ".join(f"-D{s}.proxyHost=127.0.0.1 -D{s}.proxyPort={proxy_port}" for s in ("http", "https"))
        maven = f"{java} -Daether.connector.http.useSystemProperties=true"
        repository = f"-D{_MAVEN}={places[_MAVEN]}" * (" " not in places[_MAVEN])
        added["MAVEN_OPTS"] = f"{repository} {env.get('MAVEN_OPTS', '')} {maven}"
        return added | {"GRADLE_OPTS": f"{env.get('GRADLE_OPTS', '')} {java}"}

    def _pnpm_store(self, env: Mapping[str, str], places: Mapping[str, str]) -> str | None:
        """Left to itself, pnpm would put a store in the workspace. But npm warns of pnpm's variable."""
        if "npm_config_store_dir" in env or os.path.exists(self._cwd / "package-lock.json"):
            return None
        is_used = os.path.exists(self._cwd / "package.json") and shutil.which("pnpm", path=env.get("PATH"))
        return places.get("pnpm_config_store_dir") if is_used else None

    def _needed(self) -> Iterator[Path]:
        folders = [Path(folder) for folder in os.get_exec_path(self._environ) if os.path.isabs(folder)]
        prefixes = (
            at.parent if at.name == "bin" and len(at.parts) > 3 and _is_a_prefix(at.parent) else at
            for at in folders
        )
        named = (self._environ.get(name, "") for name in _CERTIFICATES.split())
        return (
            Path(os.path.realpath(path)) for path in (sys.prefix, *map(str, prefixes), *filter(None, named))
        )


def _is_a_prefix(folder: Path) -> bool:
    return any(os.path.isdir(folder / name) for name in ("lib", "libexec", "share"))
