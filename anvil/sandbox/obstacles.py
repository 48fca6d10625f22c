"""Tells a model that the sandbox may be why its command failed. Only the hint rests on what was printed."""

from __future__ import annotations

_SIGNS = {
    "lets commands write only the workspace and /tmp, and not .git or other protected paths": (
        "read-only file system",
        "readonly database",
        "erofs",
        "device or resource busy",
    ),
    "has its own localhost, and no network but an HTTP proxy to the hosts that --sandbox-host names": (
        "network is unreachable",
        "connection refused",
        "name resolution",
        "not resolve",
        "couldn't connect",
        "not connect",
        "cannot connect",
        "failed to connect",
        "dns error",
        "enetunreach",
        "econnrefused",
        "eai_again",
    ),
    "hides keys, denied paths and the host's sockets": ("permission denied", "eacces"),
}


def obstacle(output: str, *, may_leave: bool) -> str | None:
    """The kernel tells only the command that it was blocked, in the words of an ordinary error."""
    printed = output.lower()
    limits = [limit for limit, signs in _SIGNS.items() if any(sign in printed for sign in signs)]
    if not limits:
        return None
    advice = " If the command must do that, set outside_sandbox." if may_leave else ""
    return f"The sandbox probably blocked something: it {'; it '.join(limits)}.{advice}"
