"""The exceptions that cross the engine's ports."""


class AnvilError(Exception):
    """The base of every error that Anvil raises. Its message is written for the user."""


class UsageError(AnvilError, ValueError):
    """An argument is wrong."""


class ClosedError(AnvilError):
    """The runtime or the session has been closed."""


class BusyError(AnvilError):
    """The session is running another prompt, or is open elsewhere."""


class ToolError(AnvilError):
    """A tool call failed in an expected way. The model reads the message, so say what to do instead."""


class CancelledError(AnvilError):
    """The work stopped because its cancel token was signalled."""


def explain(error: BaseException) -> str:
    """Name the cause of a failure. Only an unexpected exception shows its type."""
    if isinstance(error, AnvilError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def printable_line(text: str) -> str:
    """A server's own words, made fit to quote in an error."""
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())
