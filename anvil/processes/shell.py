"""How a line of shell is started."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

# Nobody is there to close an editor or a pager. Git's variables also overrule its config.
_EDITORS = ("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "GH_EDITOR", "HGEDITOR", "JJ_EDITOR")
_PAGERS = ("PAGER", "GIT_PAGER", "GH_PAGER", "MANPAGER", "AWS_PAGER", "PSQL_PAGER", "SYSTEMD_PAGER")
UNATTENDED = dict.fromkeys((*_EDITORS, "KUBE_EDITOR", "SVN_EDITOR"), "true") | dict.fromkeys(_PAGERS, "cat")


# Only its parent learns how a process ends. So a shell that leaves jobs behind prints its own exit code in a
# mark, waits for them, and exits with the code of the last one that it started.
_AWAIT_JOBS = (
    r"""trap '_c=$?; set +e; if [ -p /dev/fd/1 ] && [ -n "$(jobs -p)" ]; then printf "\0left:%d\0" $_c; """
    r"""wait $!; _c=$?; wait; exit $_c; fi' EXIT; """
)
LEFT_MARK = re.compile(rb"\0left:(\d+)\0")


def awaiting_jobs(command: str) -> str:
    """Return a command that reports on what its ``&`` leaves running, unless it may move its own output."""
    has_job = re.search(r"(?<![&<>|])&(?![&>])", command)
    return _AWAIT_JOBS + command if has_job and not re.search(r"\bexec\s+[\d&{<>]", command) else command


def shell_argv(command: str, environ: Mapping[str, str]) -> list[str]:
    import shutil

    shell = shutil.which("bash", path=environ.get("PATH", os.defpath)) or "/bin/sh"
    return [os.path.abspath(shell), "-c", "--", command]
