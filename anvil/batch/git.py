"""Git for a batch: in its own repositories, where no setting applies, and against a job's repository."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

import anvil
from anvil.batch.job_file import is_url
from anvil.changes.store import Edit
from anvil.core.redaction import Redactor, secrets_in
from anvil.processes.runner import ProcessRunner
from anvil.workspace.git import NO_SETTINGS, Git

GIT_SECS = 3600
OLDEST_GIT = (2, 38)
_LFS_VERSION = b"version https://git-lfs.github.com/spec/v1\n"
_POINTER = re.escape(_LFS_VERSION) + rb"(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\nsize \d+\n"


def private_git(folder: Path, token: anvil.CancelToken) -> Git:
    """Return Git for a bare repository of the batch's own, with none of the user's settings."""
    runner = ProcessRunner({"PATH": os.environ.get("PATH", os.defpath)})
    env = {"GIT_DIR": str(folder), "GIT_WORK_TREE": str(folder), **NO_SETTINGS}
    return Git(folder, runner, token, env, timeout=GIT_SECS, may_filter=False)


def link_objects(source: Path, target: Path) -> None:
    """Give the Git folder ``target`` the objects of ``source``. Git never changes them, so both share."""
    for folder in os.scandir(source / "objects"):
        if folder.name == "pack" or len(folder.name) == 2:
            os.makedirs(place := f"{target}/objects/{folder.name}", exist_ok=True)
            for name in os.listdir(folder):
                if not name.startswith(("tmp_", ".", "multi-pack-index")):
                    with contextlib.suppress(FileExistsError):
                        os.link(f"{folder.path}/{name}", f"{place}/{name}")


def copy_repository(source: Path, target: Path) -> None:
    shutil.copytree(source, target, ignore=lambda folder, _: ["objects"] if folder == str(source) else [])
    (target / "objects/info").mkdir(parents=True)
    link_objects(source, target)


def submodules_of(git: Git, commit: str) -> dict[str, str]:
    """Map the path of each submodule in a commit to the commit that it is pinned at."""
    entries = os.fsdecode(git.run("ls-tree", "-r", "-z", commit))
    return {path: at for at, path in re.findall(r"(?<![^\0])160000 commit (\w+)\t([^\0]+)", entries)}


def object_format(commit: str) -> str:
    return "sha256" if len(commit) == 64 else "sha1"


def project_name(repo: str) -> str:
    return re.sub(r"/?\.git$", "", repo.rstrip("/")).rpartition("/")[2]


def with_config(environ: Mapping[str, str], config: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which every Git also has these settings."""
    given = environ.get("GIT_CONFIG_COUNT", "")
    first = int(given) if given.isdecimal() else 0
    variables = {**environ, "GIT_CONFIG_COUNT": str(first + len(config))}
    for number, (key, value) in enumerate(config.items(), first):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def without_secrets(text: str) -> str:
    return Redactor(secrets_in(os.environ))(text)


class Remote:
    """A repository at a path or a URL. Only these commands have the user's credentials.

    Methods raise ``ToolError`` and ``CancelledError``.
    """

    def __init__(self, repo: str, token: anvil.CancelToken) -> None:
        self.repo, self._token = repo, token

    def run(self, *arguments: str, inside: Path | None = None, stdin: bytes = b"") -> str:
        """Run a command that names the repository, from the Git folder ``inside``."""
        command, *rest = arguments
        config = {"maintenance.auto": "false", "gc.auto": "0"}
        if self._git_folder:  # safe.directory names the top folder, and a transport asks about .git.
            service = "receive-pack" if command == "push" else "upload-pack"
            rest.insert(0, f"--{service}=git -c 'safe.directory=*' {service}")
            config["safe.directory"] = self._git_folder
        place = [f"--git-dir={inside}"] if inside else []
        return self._git(*place, command, *rest, config=config, stdin=stdin)

    def upload(self, large_files: Iterable[str], inside: Path) -> None:
        """Have Git LFS send these objects of the Git folder ``inside``."""
        pushing = ("lfs", "push", "--object-id", "origin", *large_files)
        self._git(f"--git-dir={inside}", *pushing, config={"remote.origin.url": self.repo})

    def ask(self, *arguments: str) -> str:
        """Run a query in the repository, or outside any if that is a URL. A failure gives no text."""
        with contextlib.suppress(anvil.ToolError):
            return self._git(*([] if is_url(self.repo) else ["-C", self.repo]), *arguments)
        return ""

    @functools.cached_property
    def _git_folder(self) -> str:
        """The ``.git`` of a path, if the user's own Git agrees to open the repository."""
        return "" if is_url(self.repo) else self.ask("rev-parse", "--absolute-git-dir")

    def _git(self, *arguments: str, config: Mapping[str, str] = {}, stdin: bytes = b"") -> str:
        path = os.pathsep.join(filter(os.path.isabs, os.get_exec_path()))
        env = {"GIT_TERMINAL_PROMPT": "0", "GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh", "PATH": path}
        runner = ProcessRunner(with_config(os.environ | env, config))
        done = runner.run(
            ["git", *arguments], cwd=Path("/"), token=self._token, timeout=GIT_SECS, stdin=stdin, keep=None
        )
        if done.code != 0:
            lines = done.stderr.decode(errors="replace").splitlines()
            said = " ".join(line.strip() for line in lines if not line.startswith("hint:"))
            raise anvil.ToolError(without_secrets(said)[-2000:] or "Git did not finish.")
        return os.fsdecode(done.stdout).removesuffix("\n")


def require_git() -> None:
    found = Remote("any:", anvil.CancelToken()).ask("version")
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < OLDEST_GIT:
        raise anvil.UsageError(
            f"Jobs with a repo need Git 2.38 or later. This machine has {found or 'no Git'}."
        )


class LargeFiles:
    """The objects of Git LFS in one Git folder, each named by its SHA-256.

    A patch holds a large file's content, and its commit a pointer, which is made here since no filter runs.
    """

    def __init__(self, git_folder: Path) -> None:
        self._objects = git_folder / "lfs/objects"

    def names(self) -> set[str]:
        return {path.name for path in self._objects.glob("*/*/*")}

    def path(self, name: str) -> Path:
        return self._objects / name[:2] / name[2:4] / name

    def keep(self, data: bytes) -> str:
        path = self.path(hashlib.sha256(data).hexdigest())
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            (draft := self._objects.with_name("draft")).write_bytes(data)
            draft.replace(path)
        return path.name

    def link_into(self, git_folder: Path) -> None:
        if self._objects.exists():
            target = git_folder / "lfs/objects"
            shutil.copytree(self._objects, target, copy_function=os.link, dirs_exist_ok=True)

    def with_pointer(self, edit: Edit) -> Edit:
        """Keep what an edit writes, and have it write a pointer. As in Git LFS, an empty file stays empty."""
        if not (new := edit.new) or new.is_link or not new.data:
            return edit
        if found := re.fullmatch(_POINTER, new.data):
            if edit.old and hashlib.sha256(edit.old.data).hexdigest() == found[1].decode():
                self.keep(edit.old.data)  # The job has moved this file into Git LFS.
            return edit
        pointer = _LFS_VERSION + f"oid sha256:{self.keep(new.data)}\nsize {len(new.data)}\n".encode()
        return replace(edit, new=replace(new, data=pointer))

    def with_content(self, edit: Edit) -> Edit:
        """Undo ``with_pointer``. An edit that only moves a file into Git LFS keeps its pointer."""
        found = re.fullmatch(_POINTER, edit.new.data) if edit.new else None
        if not (edit.new and found and (path := self.path(found[1].decode())).exists()):
            return edit
        data = path.read_bytes()
        return edit if edit.old and edit.old.data == data else replace(edit, new=replace(edit.new, data=data))
