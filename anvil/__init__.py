"""Anvil: a coding-agent runtime that does parallel work with a result you can predict.

The names below, and ``anvil.testing``, are the whole public API. docs/library.rst is its manual.
"""

import importlib
import typing

from anvil.catalog.agent import Agent
from anvil.config.settings import PermissionMode
from anvil.core.cancel_token import CancelToken
from anvil.core.elicitation import Elicitation
from anvil.core.errors import (
    AnvilError,
    BusyError,
    CancelledError,
    ClosedError,
    ConfigError,
    LimitError,
    PromptError,
    StoreError,
    ToolError,
    UndoError,
    UnknownSessionError,
    UsageError,
)
from anvil.core.events import (
    CallFinished,
    CallProgress,
    CallQueued,
    CallStarted,
    Command,
    CommandsUpdated,
    CompactionUpdated,
    Event,
    LaneFinished,
    LaneReport,
    LaneStarted,
    Notice,
    PermissionRequested,
    PlanUpdated,
    PromptFinished,
    PromptRefused,
    PromptStarted,
    PromptSteered,
    PromptUndone,
    Result,
    TextDelta,
    ThoughtDelta,
    UndoRefused,
    UsageUpdated,
)
from anvil.core.prompt import Prompt
from anvil.core.values import CheckResult, DeniedCall, Diff, Image, Resource, StructuredOutput, Usage
from anvil.store.info import SessionInfo
from anvil.version import VERSION

if typing.TYPE_CHECKING:
    from anvil.actors.messages import Answer, Cancel
    from anvil.listings import AgentListing
    from anvil.providers.registry import ModelListing
    from anvil.reply import Reply
    from anvil.runtime import Runtime
    from anvil.session import Session
    from anvil.sessions.stored_session import StoredSession
    from anvil.tools.host import Tool, tool
else:
    # These bring in the engine, which Anvil's own child processes and its lighter commands do without.
    _LOADED_ON_USE = {
        "AgentListing": "listings",
        "Answer": "actors.messages",
        "Cancel": "actors.messages",
        "ModelListing": "providers.registry",
        "Reply": "reply",
        "Runtime": "runtime",
        "Session": "session",
        "StoredSession": "sessions.stored_session",
        "Tool": "tools.host",
        "tool": "tools.host",
    }

    def __getattr__(name):
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module 'anvil' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"anvil.{_LOADED_ON_USE[name]}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = VERSION

__all__ = [
    "Agent",
    "AgentListing",
    "Answer",
    "AnvilError",
    "BusyError",
    "CallFinished",
    "CallProgress",
    "CallQueued",
    "CallStarted",
    "Cancel",
    "CancelToken",
    "CancelledError",
    "CheckResult",
    "ClosedError",
    "Command",
    "CommandsUpdated",
    "CompactionUpdated",
    "ConfigError",
    "DeniedCall",
    "Diff",
    "Elicitation",
    "Event",
    "Image",
    "LaneFinished",
    "LaneReport",
    "LaneStarted",
    "LimitError",
    "ModelListing",
    "Notice",
    "PermissionMode",
    "PermissionRequested",
    "PlanUpdated",
    "Prompt",
    "PromptError",
    "PromptFinished",
    "PromptRefused",
    "PromptStarted",
    "PromptSteered",
    "PromptUndone",
    "Reply",
    "Resource",
    "Result",
    "Runtime",
    "Session",
    "SessionInfo",
    "StoreError",
    "StoredSession",
    "StructuredOutput",
    "TextDelta",
    "ThoughtDelta",
    "Tool",
    "ToolError",
    "UndoError",
    "UndoRefused",
    "UnknownSessionError",
    "Usage",
    "UsageError",
    "UsageUpdated",
    "tool",
]
