"""Runs every Git command of ours, so that no repository can make one run a program or reach the network.

Git also walks folders for us, which applies ``.gitignore`` and keeps the work out of this process.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from anvil.config.app_dirs import git_root
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError, shortage
from anvil.processes.child import Sink
from anvil.processes.runner import ProcessRunner
from anvil.workspace.removal import scratch_folder
from anvil.workspace.workspace import Workspace

TIMEOUT_SECS = 30

NO_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}

_INHERITED = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH")
_ENVIRON = {
    "GIT_ALLOW_PROTOCOL": "",  # Stops the fetch of a partial clone where Git predates the next variable.
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_TERMINAL_PROMPT": "0",
    "LANGUAGE": "en",
    "LC_ALL": "C.UTF-8",
}
_CONFIG = {
    "safe.bareRepository": "explicit",
    # These run programs.
    "core.fsmonitor": "",
    "core.hooksPath": os.devnull,
    "log.showSignature": "false",
    "maintenance.auto": "false",
    "gc.auto": "0",
    # These enter submodules, whose own config we have not seen.
    "submodule.recurse": "false",
    "status.submoduleSummary": "false",
    "diff.submodule": "short",
    # This hides changes.
    "core.ignoreStat": "false",
    # These write.
    "diff.autoRefreshIndex": "false",
    "index.sparse": "false",
    # These read any file, or follow one out of the paths asked for.
    "diff.orderFile": os.devnull,
    "mailmap.file": os.devnull,
    "mailmap.blob": "",
    "log.follow": "false",
    # These change the form of the output.
    "color.ui": "false",
    "color.diff": "false",
    "color.grep": "false",
    "color.status": "false",
    "core.quotePath": "false",
    "diff.mnemonicPrefix": "false",
    "diff.noprefix": "false",
    "diff.relative": "false",
    "grep.fullName": "false",
    "status.relativePaths": "true",
}
_DIFF_FLAGS = ("--no-ext-diff", "--no-textconv", "--ignore-submodules=dirty")
_FLAGS = {  # For settings that only a flag turns off.
    "blame": ("--no-textconv", "--no-ignore-revs-file"),
    "status": ("--ignore-submodules=dirty",),
    **dict.fromkeys(("diff", "diff-files", "diff-index", "diff-tree", "log", "show"), _DIFF_FLAGS),
}
_NO_FILTER = {"clean": "", "smudge": "", "process": "", "required": "false"}
_ANY_FILE = "/anvil-probe"


class Git:
    """Git in one directory, for one job. ``env`` adds variables, such as ``GIT_INDEX_FILE``.

    Unless ``env`` sets ``GIT_DIR``, the directory decides whose config is read: never take it from a model.
    A job that only lists or greps cannot run a filter, and saves a process with ``may_filter`` false.
    """

    def __init__(
        self,
        directory: Path,
        runner: ProcessRunner,
        token: CancelToken,
        env: Mapping[str, str] = {},
        *,
        timeout: float = 0,
        may_filter: bool = True,
    ) -> None:
        self._timeout = timeout or TIMEOUT_SECS
        self._may_filter = may_filter
        self._directory = directory
        self._token = token
        self._runner = runner
        top, environ = git_root(directory) or directory, runner.environ
        self._env = {
            **{name: value for name, value in environ.items() if name[:4] != "GIT_" or name in _INHERITED},
            **_ENVIRON,
            # A relative entry would find a program named git in the workspace.
            "PATH": os.pathsep.join(filter(os.path.isabs, os.get_exec_path(environ))),
            "GIT_WORK_TREE": str(top),  # Overrules core.worktree.
            "GIT_CEILING_DIRECTORIES": str(top.parent),  # A broken .git must not lead to an outer one.
            **env,
        }

    def run(
        self,
        *args: str,
        stdin: bytes = b"",
        env: Mapping[str, str] = {},
        sink: Sink | None = None,
        ok: tuple[int, ...] = (0,),
        config: Mapping[str, str] | None = None,
    ) -> bytes:
        """Return all of stdout, unless ``sink`` takes it. An exit code not in ``ok`` is a ``ToolError``."""
        command, *rest = args
        done = self._runner.run(
            ["git", "--no-pager", "--no-optional-locks", command, *_FLAGS.get(command, ()), *rest],
            cwd=self._directory,
            env={**self._env, **env, **as_variables(config or self.config, self._runner.environ)},
            token=self._token,
            timeout=self._timeout,
            stdin=stdin,
            keep=None,
            sink=sink,
        )
        if done.code is None:
            raise ToolError(f"It timed out after {self._timeout} s. Ask for less, or use a simpler pattern.")
        if done.code not in ok:
            raise ToolError(_complaint(done.stderr) or f"git {command} failed with exit code {done.code}.")
        return done.stdout

    def names(self, *args: str, stdin: bytes = b"", ok: tuple[int, ...] = (0,)) -> list[str]:
        """Return the entries of a command that ends each with NUL, as ``-z`` has it."""
        return os.fsdecode(self.run(*args, stdin=stdin, ok=ok)).split("\0")[:-1]

    def folder(self, option: str) -> Path:
        """Return its ``--git-dir`` or ``--git-common-dir``, which differ in a linked worktree."""
        named = self.run("rev-parse", "--path-format=absolute", option).removesuffix(b"\n")
        return Path(os.path.realpath(os.fsdecode(named)))

    @property
    def config(self) -> dict[str, str]:
        """The settings that keep the repository from running anything."""
        return {**_CONFIG, **self._filters_off} if self._may_filter else _CONFIG

    @functools.cached_property
    def _filters_off(self) -> dict[str, str]:
        """The settings that empty each filter by name, since Git has no switch for them all."""
        query = ("config", "--null", "--name-only", "--get-regexp", r"^filter\.")
        keys = os.fsdecode(self.run(*query, ok=(0, 1), config=_CONFIG)).split("\0")[:-1]
        return {f"{key.rpartition('.')[0]}.{part}": off for key in keys for part, off in _NO_FILTER.items()}


def as_variables(config: Mapping[str, str], environ: Mapping[str, str] = {}) -> dict[str, str]:
    """Spell settings as variables, which unlike ``-c`` take a key with "=" and reach a Git that another runs.

    Of the settings in ``environ``, only those that say whose repositories may be opened are kept.
    """
    trusted = [(key, value) for key, value in _settings_in(environ) if key.lower() == "safe.directory"]
    variables = {"GIT_CONFIG_COUNT": str(len(trusted) + len(config))}
    for number, (key, value) in enumerate([*trusted, *config.items()]):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def _settings_in(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    with contextlib.suppress(KeyError, ValueError):
        for number in range(int(environ["GIT_CONFIG_COUNT"])):
            yield environ[f"GIT_CONFIG_KEY_{number}"], environ[f"GIT_CONFIG_VALUE_{number}"]
    if given := environ.get("GIT_CONFIG_PARAMETERS"):  # What ``git -c`` hands to a hook or an alias.
        import shlex

        with contextlib.suppress(ValueError):
            yield from (setting.partition("=")[::2] for setting in shlex.split(given))


def _complaint(stderr: bytes) -> str:
    """Return Git's errors and last advice. Warnings can quote any file that the config names, so they go."""
    before, fatal, last_words = f"\n{stderr.decode(errors='replace')}".rpartition("\nfatal: ")
    lines = (before if fatal else last_words).split("\n")
    errors = [line[7:] for line in lines if line.startswith(("fatal: ", "error: "))]
    return "\n".join([*errors, last_words if fatal else ""]).strip()[-2000:]


def wholly_ignored(git: Git, folders: Sequence[str]) -> list[str]:
    """Return the folders in which a new file would be ignored: by their name, or a ``*`` as in ``.venv``."""
    found = ignored_among(git, [folder + _ANY_FILE for folder in folders])
    return [name.removesuffix(_ANY_FILE) for name in found]


def nul_ended(names: Iterable[str]) -> bytes:
    """Encode names for a Git command that reads them with ``-z``."""
    return b"".join(os.fsencode(f"{name}\0") for name in names)


def ignored_among(git: Git, paths: Sequence[str]) -> list[str]:
    """Return the paths that the rules ignore, whether or not they exist or are tracked."""
    names = nul_ended(paths)
    return git.names("check-ignore", "--no-index", "-z", "--stdin", stdin=names, ok=(0, 1)) if names else []


@contextlib.contextmanager
def walker(workspace: Workspace, folder: Path, token: CancelToken) -> Iterator[Git]:
    """Yield Git in a folder with an empty repository of ours, so none is needed and no config is read."""
    top = git_root(folder) or workspace.base_of(folder) or folder

    def fill(scratch: Path) -> None:
        for name in ("objects", "refs", "info"):
            (scratch / name).mkdir()
        (scratch / "HEAD").write_text("ref: refs/heads/main\n")
        (scratch / "info/attributes").write_text("* !diff\n")  # Content alone says what is binary.
        (scratch / "info/exclude").symlink_to(_common_folder(top) / "info/exclude")

    with scratch_folder(fill, workspace.outputs.folder.parent if workspace.outputs else None) as scratch:

        def starting_at(tree: Path) -> Git:
            env = {"GIT_DIR": str(scratch), "GIT_WORK_TREE": str(tree)}
            return Git(folder, workspace.runner, token, env, may_filter=False)

        git = starting_at(top)
        is_ignored = folder != top and git.run("check-ignore", "--no-index", str(folder), ok=(0, 1))
        yield starting_at(folder) if is_ignored else git


def tracked_but_ignored(
    workspace: Workspace, folder: Path, token: CancelToken, pathspecs: Sequence[str] = ()
) -> list[str]:
    """The files that a walker misses, since only the real repository knows that they are tracked."""
    if git_root(folder) is None:
        return []
    git = Git(folder, workspace.runner, token, may_filter=False)
    try:
        names = git.names("ls-files", "-z", "--cached", "--ignored", "--exclude-standard", "--", *pathspecs)
    except ToolError as error:
        if shortage(error):
            raise
        return []  # A repository that Git will not open can still be searched.
    # The index may name a file twice, or one that is gone, or one whose folder has become a symlink.
    return [name for name in dict.fromkeys(names) if _is_real_file(f"{folder}/{name}")]


def walk(workspace: Workspace, folder: Path, token: CancelToken) -> Iterator[str]:
    """The files below a folder, relative to it."""
    with walker(workspace, folder, token) as git:
        names = git.names("ls-files", "-z", "--others", "--exclude-standard")
    for name in dict.fromkeys(names + tracked_but_ignored(workspace, folder, token)):
        token.raise_if_cancelled()
        if name.endswith("/"):  # Git stops at a repository inside another.
            yield from (name + inner for inner in walk(workspace, folder / name, token))
        else:
            yield name


def likely_links(workspace: Workspace, folder: Path, token: CancelToken) -> list[str]:
    """Name the symlinks that can be found without a walk: those in the folder itself, and tracked ones."""
    names = []
    with contextlib.suppress(OSError, ToolError):
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.is_symlink()]
        if git_root(folder):
            index = Git(folder, workspace.runner, token, may_filter=False).run("ls-files", "-z", "--stage")
            names += map(os.fsdecode, re.findall(rb"\x00120000 [^\t]*\t([^\0]*)", b"\0" + index))
    return sorted(set(names))


def _common_folder(top: Path) -> Path:
    """Find the repository's shared folder. In a linked worktree or a submodule, ``.git`` only names it."""
    folder = top / ".git"
    for name, start in ((".git", "gitdir: "), ("commondir", "")):
        holder = top if start else folder
        with contextlib.suppress(OSError):
            if (holder / name).is_file():
                folder = holder / os.fsdecode((holder / name).read_bytes()).strip().removeprefix(start)
    return folder


def _is_real_file(path: str) -> bool:
    return os.path.isfile(path) and os.path.realpath(path) == os.path.normpath(path)
