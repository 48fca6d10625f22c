"""Anvil: a coding-agent runtime that does parallel work with a result you can predict.

The names below, and ``anvil.testing``, are the whole public API. docs/library.rst is its manual.
"""

import importlib
import typing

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
from anvil.version import VERSION

if typing.TYPE_CHECKING:
    from anvil.actors.messages import Answer, Cancel
    from anvil.catalog.agent import Agent
    from anvil.core.cancel_token import CancelToken
    from anvil.core.elicitation import Elicitation
    from anvil.core.events import (
        CallFinished,
        CallProgress,
        CallQueued,
        CallStarted,
        ChangeSentBack,
        CheckFinished,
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
        PromptRedone,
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
    from anvil.core.tool import PermissionMode
    from anvil.core.values import (
        ChangeReport,
        CheckResult,
        DeniedCall,
        Diff,
        Image,
        Resource,
        StructuredOutput,
        Usage,
    )
    from anvil.listings import AgentListing
    from anvil.providers.registry import ModelListing
    from anvil.reply import Reply
    from anvil.runtime import Runtime
    from anvil.session import Session
    from anvil.sessions.stored_session import StoredSession
    from anvil.store.info import SessionInfo
    from anvil.tools.host import Tool, tool
else:
    # These load on first use, so that Anvil's child processes and lighter commands do without most of them.
    _MODULES = {
        **dict.fromkeys(("Answer", "Cancel"), "actors.messages"),
        **dict.fromkeys(("ChangeReport", "CheckResult", "DeniedCall", "Diff", "Image"), "core.values"),
        **dict.fromkeys(("Resource", "StructuredOutput", "Usage"), "core.values"),
        **dict.fromkeys(("Tool", "tool"), "tools.host"),
        "Agent": "catalog.agent",
        "AgentListing": "listings",
        "CancelToken": "core.cancel_token",
        "Elicitation": "core.elicitation",
        "ModelListing": "providers.registry",
        "PermissionMode": "core.tool",
        "Prompt": "core.prompt",
        "Reply": "reply",
        "Runtime": "runtime",
        "Session": "session",
        "SessionInfo": "store.info",
        "StoredSession": "sessions.stored_session",
    }

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'anvil' has no attribute {name!r}")
        module = _MODULES.get(name, "core.events")
        value = globals()[name] = getattr(importlib.import_module(f"anvil.{module}"), name)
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
    "ChangeReport",
    "ChangeSentBack",
    "CheckFinished",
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
    "PromptRedone",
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
