"""Anvil: a coding-agent runtime that does parallel work with a result you can predict.

The names below, and ``anvil.testing``, are the whole public API. docs/library.rst is its manual.
"""

import importlib
import typing

from anvil.version import VERSION

__version__ = VERSION

if typing.TYPE_CHECKING:
    from anvil.actors.messages import Answer as Answer
    from anvil.actors.messages import Cancel as Cancel
    from anvil.catalog.agent import Agent as Agent
    from anvil.core.cancel_token import CancelToken as CancelToken
    from anvil.core.elicitation import Elicitation as Elicitation
    from anvil.core.errors import AnvilError as AnvilError
    from anvil.core.errors import BusyError as BusyError
    from anvil.core.errors import CancelledError as CancelledError
    from anvil.core.errors import ClosedError as ClosedError
    from anvil.core.errors import ConfigError as ConfigError
    from anvil.core.errors import LimitError as LimitError
    from anvil.core.errors import PromptError as PromptError
    from anvil.core.errors import StoreError as StoreError
    from anvil.core.errors import ToolError as ToolError
    from anvil.core.errors import UndoError as UndoError
    from anvil.core.errors import UnknownSessionError as UnknownSessionError
    from anvil.core.errors import UsageError as UsageError
    from anvil.core.events import CallFinished as CallFinished
    from anvil.core.events import CallProgress as CallProgress
    from anvil.core.events import CallQueued as CallQueued
    from anvil.core.events import CallStarted as CallStarted
    from anvil.core.events import ChangeSentBack as ChangeSentBack
    from anvil.core.events import CheckFinished as CheckFinished
    from anvil.core.events import Command as Command
    from anvil.core.events import CommandsUpdated as CommandsUpdated
    from anvil.core.events import CompactionUpdated as CompactionUpdated
    from anvil.core.events import Event as Event
    from anvil.core.events import LaneFinished as LaneFinished
    from anvil.core.events import LaneReport as LaneReport
    from anvil.core.events import LaneStarted as LaneStarted
    from anvil.core.events import Notice as Notice
    from anvil.core.events import PermissionRequested as PermissionRequested
    from anvil.core.events import PlanUpdated as PlanUpdated
    from anvil.core.events import PromptFinished as PromptFinished
    from anvil.core.events import PromptRedone as PromptRedone
    from anvil.core.events import PromptRefused as PromptRefused
    from anvil.core.events import PromptStarted as PromptStarted
    from anvil.core.events import PromptSteered as PromptSteered
    from anvil.core.events import PromptUndone as PromptUndone
    from anvil.core.events import Result as Result
    from anvil.core.events import TextDelta as TextDelta
    from anvil.core.events import ThoughtDelta as ThoughtDelta
    from anvil.core.events import UndoRefused as UndoRefused
    from anvil.core.events import UsageUpdated as UsageUpdated
    from anvil.core.prompt import Prompt as Prompt
    from anvil.core.tool import PermissionMode as PermissionMode
    from anvil.core.values import ChangeReport as ChangeReport
    from anvil.core.values import CheckResult as CheckResult
    from anvil.core.values import DeniedCall as DeniedCall
    from anvil.core.values import Diff as Diff
    from anvil.core.values import Image as Image
    from anvil.core.values import Resource as Resource
    from anvil.core.values import StructuredOutput as StructuredOutput
    from anvil.core.values import Usage as Usage
    from anvil.listings import AgentListing as AgentListing
    from anvil.providers.registry import ModelListing as ModelListing
    from anvil.reply import Reply as Reply
    from anvil.runtime import Runtime as Runtime
    from anvil.session import Session as Session
    from anvil.sessions.stored import StoredSession as StoredSession
    from anvil.store.info import SessionInfo as SessionInfo
    from anvil.tools.host import Tool as Tool
    from anvil.tools.host import tool as tool
else:
    # Each loads on first use, so that Anvil's child processes and lighter commands do without most of them.
    _NAMES = {
        "anvil.actors.messages": "Answer Cancel",
        "anvil.catalog.agent": "Agent",
        "anvil.core.cancel_token": "CancelToken",
        "anvil.core.elicitation": "Elicitation",
        "anvil.core.errors": (
            "AnvilError BusyError CancelledError ClosedError ConfigError LimitError PromptError StoreError "
            "ToolError UndoError UnknownSessionError UsageError"
        ),
        "anvil.core.events": (
            "CallFinished CallProgress CallQueued CallStarted ChangeSentBack CheckFinished Command "
            "CommandsUpdated CompactionUpdated Event LaneFinished LaneReport LaneStarted Notice "
            "PermissionRequested PlanUpdated PromptFinished PromptRedone PromptRefused PromptStarted "
            "PromptSteered PromptUndone Result TextDelta ThoughtDelta UndoRefused UsageUpdated"
        ),
        "anvil.core.prompt": "Prompt",
        "anvil.core.tool": "PermissionMode",
        "anvil.core.values": "ChangeReport CheckResult DeniedCall Diff Image Resource StructuredOutput Usage",
        "anvil.listings": "AgentListing",
        "anvil.providers.registry": "ModelListing",
        "anvil.reply": "Reply",
        "anvil.runtime": "Runtime",
        "anvil.session": "Session",
        "anvil.sessions.stored": "StoredSession",
        "anvil.store.info": "SessionInfo",
        "anvil.tools.host": "Tool tool",
    }
    _MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'anvil' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
