"""Opens a session, new or stored, and starts its root actor."""

from __future__ import annotations

from pathlib import Path

from anvil.actors.context import Caller, SessionServices
from anvil.actors.messages import Report
from anvil.actors.session_actor import RootSession
from anvil.actors.system import Address
from anvil.actors.threads import SupervisedActor
from anvil.core.cancel_token import CancelToken
from anvil.core.prompt import Prompt
from anvil.engine.history import History
from anvil.engine.progress import PromptProgress
from anvil.engine.prompt_config import Prepared, PromptConfig, PromptPreparer, SessionState
from anvil.sessions.resources import SessionResources
from anvil.sessions.runtime_services import OnDemand
from anvil.sessions.session_tracer import SessionTracer


def open_session(session: SessionResources, cwd: Path | None, *, is_new: bool) -> SupervisedActor:
    """Open the session's parts, and return its root actor. A failure leaves nothing open."""
    try:
        history = session.open(cwd, is_new=is_new)
        return session.runtime.actors.spawn(lambda me: _root(session, history, me))
    except BaseException:
        session.on_close.close()
        raise


def _root(session: SessionResources, history: History, me: Address) -> RootSession:
    runtime, options, caller = session.runtime, session.options, Caller()
    session.root = me
    services = SessionServices(
        session_id=session.id,
        actors=runtime.actors,
        journal=session.journal,
        trace=SessionTracer(runtime, session.id, caller),
        caller=caller,
        permissions=session.permissions,
        unpaused=session.unpaused,
        max_parallel=session.settings.max_parallel,
        watch_lanes=session.settings.lane_controls or options.get("lane_events", False),
        lane_text=options.get("lane_text", True),
        snapshots=session.snapshots,
        live_text=options.get("live_text", True),
        before_change=session.mcp_servers.note_change,
        before_own_change=session.workspace.note_mutation,
        redact=runtime.providers.redact,
        screens_prompts=session.screens_prompts,
    )
    sink = options.get("sink")
    return RootSession(me, services, LazyPreparer(session), history, None if sink is None else sink.tell)


class LazyPreparer:
    """Implements ``PromptPreparer``, by importing and making the real one when the first prompt comes."""

    def __init__(self, session: SessionResources) -> None:
        def make() -> PromptPreparer:
            from anvil.sessions.prompt_preparer import SessionPromptPreparer

            return SessionPromptPreparer(session, lambda event: session.root.tell(Report(event)))

        self._real = OnDemand(make)

    def prepare(self, prompt: Prompt, state: SessionState, token: CancelToken) -> Prepared:
        return self._real().prepare(prompt, state, token)

    def resume(self, progress: PromptProgress, state: SessionState, token: CancelToken) -> PromptConfig:
        return self._real().resume(progress, state, token)
