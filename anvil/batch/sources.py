"""The copies of repositories that checkouts are made from.

A run copies each repository once, so the user's own is only ever read, and every job sees the same ``HEAD``.
A worker on another machine gets that copy through the database, so it needs no folder and no credentials.
The commits that the batch itself makes reach every worker that way, as a chain of small packs. The first
line of each names the commit before it, and then the large files that came with it.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import tarfile
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import anvil
from anvil.batch.database import BatchTables
from anvil.batch.git import LargeFiles, Remote, object_format, private_git, submodules_of
from anvil.batch.job_file import is_url
from anvil.batch.messages import Origin, Submodule
from anvil.changes.store import ChangeStore
from anvil.workspace.git import Git
from anvil.workspace.removal import remove

logger = logging.getLogger("anvil")

_PART_BYTES = 4 * 1024 * 1024


def source_name(repo: str) -> str:
    return hashlib.sha256(repo.encode(errors="replace")).hexdigest()[:32]


class Sources:
    """Makes and sends a run's copies, on one thread. Methods raise ``ToolError`` and ``CancelledError``."""

    def __init__(self, folder: Path, tables: BatchTables, token: anvil.CancelToken) -> None:
        self._folder, self._tables, self._token = folder, tables, token
        self._problems: dict[str, str | None] = {}  # Of each repository that has been tried.
        self._commits: dict[tuple[str, str], str] = {}
        self._submodules: dict[tuple[str, str], list[Submodule]] = {}
        self._promisors: dict[str, str] = {}  # For a partial clone, the repository that has what it lacks.
        self._fetches = Counter[str]()  # Each gives the copy a new name, so that workers get it again.
        self._shared: set[str] = set()
        self._last_pack: dict[Path, str] = {}
        self._large_shared = defaultdict[Path, set[str]](set)
        remove(folder)

    def commit(self, repo: str, revision: str) -> str:
        if (repo, revision) not in self._commits:
            if not (found := self._resolve(repo, f"{revision}^{{commit}}")):
                raise anvil.ToolError(f"The repository has no commit {revision!r:.200}.")
            self._complete(repo, found)
            self._commits[repo, revision] = found
        return self._commits[repo, revision]

    def branch_named(self, repo: str, revision: str) -> str | None:
        ref = self._resolve(repo, revision, "--symbolic-full-name")
        found = re.fullmatch(r"refs/(?:heads|remotes/[^/]+)/(.+)", ref)
        return found[1] if found else None

    def origin(self, repo: str, commit: str, job: str, *, share: bool) -> Origin:
        """Say what a checkout at ``commit`` needs. With ``share``, send that to the database."""
        if (repo, commit) not in self._submodules:
            self._submodules[repo, commit] = list(self._find_submodules(repo, commit, job))
        inner = self._submodules[repo, commit]
        for each in (repo, *(submodule.repo for submodule in inner)) if share else ():
            self._share(each)
        return Origin(self._name(repo), [Submodule(s.path, "", s.commit, self._name(s.repo)) for s in inner])

    def share_commit(self, folder: Path, commit: str, known: str | None) -> None:
        """Send a commit of the repository in ``folder``, less ``known`` and all that was sent before."""
        if commit in self._shared:
            return
        large_files, earlier = LargeFiles(folder), self._last_pack.get(folder, "")
        large = large_files.names() - self._large_shared[folder]
        for name in large:
            with open(large_files.path(name), "rb") as content:
                self._put(f"lfs-{name}", content)
        wanted = "".join([f"{commit}\n", *(f"^{each}\n" for each in (earlier, known) if each)])
        with tempfile.TemporaryFile(dir=self._folder) as file:
            file.write(f"{' '.join([earlier, *large])}\n".encode())
            packing = ("pack-objects", "--revs", "--stdout", "--quiet", "--missing=allow-any")
            private_git(folder, self._token).run(*packing, stdin=wanted.encode(), sink=file.write)
            self._put(commit, file)
        self._last_pack[folder] = commit
        self._large_shared[folder] |= large

    def copy(self, repo: str) -> Path:
        path = self._folder / source_name(repo)
        if repo not in self._problems:
            try:
                self._clone(repo, path)
                self._problems[repo] = None
            except anvil.ToolError as error:
                is_folder = os.path.isdir(repo) and "safe.directory" not in str(error)
                advice = "\nGive the top folder of a Git repository." if is_folder else ""
                self._problems[repo] = f"The repository cannot be cloned: {error}{advice}"
        if problem := self._problems[repo]:
            raise anvil.ToolError(problem)
        return path

    def _name(self, repo: str) -> str:
        return source_name(repo) + (f".{self._fetches[repo]}" if repo in self._fetches else "")

    def _share(self, repo: str) -> None:
        if self._name(repo) not in self._shared:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
                    archive.add(self.copy(repo), ".")
                self._put(self._name(repo), file)

    def _put(self, name: str, file: IO[bytes]) -> None:
        file.seek(0)
        self._tables.put_source(name, iter(lambda: file.read(_PART_BYTES), b""))
        self._shared.add(name)

    def _clone(self, repo: str, path: Path) -> None:
        """Mirror a folder, to have ``origin/main`` too. A URL's mirror would have every pull request."""
        self._folder.mkdir(exist_ok=True)
        remote, promisors = Remote(repo, self._token), ("--get-regexp", r"^remote\..*\.promisor$", "true")
        kind, promised = ("--bare", "") if is_url(repo) else ("--mirror", remote.ask("config", *promisors))
        options = [kind, "--quiet", "--no-hardlinks", "--template=", "--origin=origin"]
        remote.run("clone", *options, *([] if promised else ["--dissociate"]), "--", repo, str(path))
        git = private_git(path, self._token)
        git.run("config", "--remove-section", "remote.origin")  # So that no job can push to it.
        git.run("config", "core.bare", "false")
        if not promised and len(list(path.glob("objects/??"))) > 100:  # Every checkout links each such file.
            git.run("repack", "-d", "-q", "-n", "--window=0", "--no-write-bitmap-index")
        if promised:
            url = self._promisors[repo] = remote.ask("config", promised.partition(".promisor ")[0] + ".url")
            # A job can then read old versions of files, as far as its own credentials go.
            git.run("config", "remote.promisor.url", re.sub(r"(?<=://)[^/]*:[^/]*@", "", url))
            git.run("config", "remote.promisor.pushurl", os.devnull)
            git.run("config", "remote.promisor.promisor", "true")

    def _complete(self, repo: str, commit: str) -> None:
        """Fetch the files of a commit that a partial clone lacks. A missing folder may hide more."""
        asked: list[bytes] = []
        listing = ("rev-list", "--objects", "--no-walk", "--missing=print", commit, "--")
        options = ("--quiet", "--no-tags", "--no-write-fetch-head", "--filter=blob:none", "--stdin")
        fetching = ("fetch", *options, "--recurse-submodules=no", "promisor")
        url = self._promisors.get(repo)
        while url and (missing := re.findall(rb"(?m)^\?(\w+\n)", self._git(repo).run(*listing))):
            try:
                if missing == asked:
                    raise anvil.ToolError("Its remote did not send them.")
                Remote(url, self._token).run(*fetching, inside=self.copy(repo), stdin=b"".join(missing))
            except anvil.ToolError as error:
                problem = f"The files that the partial clone lacks cannot be fetched: {error}"
                raise anvil.ToolError(problem) from None
            asked = missing
            self._fetches[repo] += 1

    def _find_submodules(self, repo: str, commit: str, job: str) -> Iterator[Submodule]:
        """Yield those at any depth, each before the ones inside it. One that cannot be had is left empty."""
        git, settings = self._git(repo), dict[str, dict[str, str]]()
        listing = git.run("config", "--null", f"--blob={commit}:.gitmodules", "--list", ok=(0, 1, 128))
        for name, key, value in re.findall(r"submodule\.([^\n\0]+)\.(\w+)\n([^\0]*)\0", os.fsdecode(listing)):
            settings.setdefault(name, {})[key] = value
        pinned = submodules_of(git, commit) if settings else {}
        for each in settings.values():
            if (path := each.get("path", "")) in pinned and each.get("update") != "none":
                try:
                    inner = self._submodule_source(repo, path, each.get("url", ""), pinned[path])
                except anvil.ToolError as error:
                    logger.warning("Job %s: the submodule %s is left empty. %s", job, path, error)
                    continue
                yield Submodule(path, inner, pinned[path])
                for nested in self._find_submodules(inner, pinned[path], job):
                    yield Submodule(f"{path}/{nested.path}", nested.repo, nested.commit)

    def _submodule_source(self, repo: str, path: str, url: str, commit: str) -> str:
        """Prefer the clone that the user has. As in Git, a repository cannot name any folder it likes."""
        remote, own = Remote(repo, self._token), f"{repo}/{path}"
        if os.path.exists(f"{own}/.git") and Remote(own, self._token).ask("cat-file", "-t", commit):
            self.commit(own, commit)
            return own
        if url.startswith(("./", "../")):
            url = _joined(repo if is_url(repo) else remote.ask("config", "remote.origin.url") or repo, url)
        is_folder = not is_url(url) or url.startswith("file:")
        if is_folder and remote.ask("config", "protocol.file.allow") != "always":
            raise anvil.ToolError(f"{url} is a folder, which needs protocol.file.allow=always.")
        if not self._resolve(url, f"{commit}^{{commit}}"):
            Remote(url, self._token).run("fetch", "--quiet", "--", url, commit, inside=self.copy(url))
            self._fetches[url] += 1
        return url

    def _resolve(self, repo: str, revision: str, *options: str) -> str:
        query = ("rev-parse", "--verify", "--quiet", *options, "--end-of-options", revision)
        return self._git(repo).run(*query, ok=(0, 1)).decode(errors="replace").strip()

    def _git(self, repo: str) -> Git:
        return private_git(self.copy(repo), self._token)


def _joined(base: str, relative: str) -> str:
    """Resolve a submodule's relative URL. In ``host:path``, the colon counts as a slash."""
    base, separator = base.rstrip("/").removesuffix("/.git"), "/"
    while relative.startswith(("./", "../")):
        step, _, relative = relative.partition("/")
        if step == ".." and (found := re.fullmatch(r"(.*)([/:])[^/:]*", base)):
            base, separator = found[1], found[2]
    return f"{base}{separator}{relative}"


class Downloads:
    """Gets a run's copies for a worker, on any thread. The batch's own workers find them in ``local``."""

    def __init__(self, folder: Path, tables: BatchTables, local: Path | None) -> None:
        self._folder, self._tables, self._local = folder, tables, local
        self._lock = threading.Lock()
        self._unpacked = {""}

    def repository(self, name: str) -> Path:
        if self._local:
            return self._local / name.partition(".")[0]
        with self._lock:
            if not (path := self._folder / name).exists():
                remove(draft := self._folder / "draft")
                with self._download(name) as file, tarfile.open(fileobj=file) as archive:
                    archive.extractall(draft, filter="data")
                draft.rename(path)
        return path

    def commits(self, branch: str, commit: str) -> Path:
        """Return a Git folder with the objects that lead from a branch's repository to this commit."""
        folder, packs = self._folder / branch, dict[str, bytes]()
        with self._lock:
            if not folder.exists():
                ChangeStore(folder, folder, os.environ).create(object_format=object_format(commit))
            while commit not in self._unpacked and commit not in packs:
                with self._download(commit) as file:
                    earlier, *large = file.readline().decode().removesuffix("\n").split(" ")
                    packs[commit] = file.read()
                for name in large:
                    with self._download(f"lfs-{name}") as file:
                        LargeFiles(folder).keep(file.read())
                commit = earlier
            for pack in reversed(packs.values()):
                private_git(folder, anvil.CancelToken()).run("unpack-objects", "-q", stdin=pack)
            self._unpacked.update(packs)
        return folder

    def close(self) -> None:
        remove(self._folder)

    @contextlib.contextmanager
    def _download(self, name: str) -> Iterator[IO[bytes]]:
        def fetch() -> None:
            file.seek(0)  # An outage may have cut the last try short.
            file.truncate()
            file.writelines(self._tables.get_source(name))

        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            self._tables.database.patiently(fetch)
            if not file.tell():  # The batch has ended its run, and will ask again.
                raise anvil.CancelledError
            file.seek(0)
            yield file
