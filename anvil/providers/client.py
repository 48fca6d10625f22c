"""A conversation's line to a model: one connection, and the tries of each request."""

from __future__ import annotations

import asyncio
import math
import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from anvil.config.settings import Settings
from anvil.core.errors import explain
from anvil.core.model import ModelFailure, ModelRequest, Remark, Retrying, Stream
from anvil.core.values import ModelReply, Usage, Value
from anvil.event_loop import wait_for
from anvil.providers.anthropic import Messages
from anvil.providers.api import Api, Target
from anvil.providers.back_off import RATE_LIMIT_PATIENCE, RateLimit, RequestMeter, SessionMemory, retry_delay
from anvil.providers.body import BodyWriter
from anvil.providers.chat import ChatCompletions
from anvil.providers.failures import (
    RateLimitError,
    RefusedProviderDataError,
    RequestError,
    StaleConnectionError,
)
from anvil.providers.http_messages import Transport
from anvil.providers.network import Network, request_to, url_of
from anvil.providers.ollama import OllamaChat
from anvil.providers.presets import Provider
from anvil.providers.profiles import ModelProfile
from anvil.providers.responses import Responses
from anvil.providers.timed_stream import TimedStream

if TYPE_CHECKING:
    from anvil.providers.local.servers import LocalServers


SAFE_MAX_OUTPUT = 8192

# Each sets a field one way only, so a server cannot keep a request going round.
_CHANGES: dict[str, dict[str, object]] = {
    r"reasoning\.summary|reasoning summaries": {"summarizes_reasoning": False},
    r"cache_control": {"caches_on_request": False},
    r"prompt_cache_breakpoint": {"takes_breakpoints": False},
    r"defer_loading|tool_reference|additional_tools": {"defers_tools": False},
    r"extra_content": {"needs_signed_calls": False},
    r"reasoning_content.{0,40}(unsupported|not permitted)": {"needs_reasoning_with_calls": False},
    r"eager_input_streaming|logprobs": {"streams_calls": False},
    r"thinking\.type\.adaptive": {"adaptive": True},
    r"unexpected message role|role.{0,40}developer|developer.{0,20}role": {"has_developer_role": False},
    r"(must|should) alternate|unexpected role .?user.? after role|successive user": {
        "alternates_roles": True
    },
}
_SMALLEST_WINDOW = 2048
_BYTES_PER_TOKEN = 4

_APIS: dict[str, type[Api]] = {
    "openai": ChatCompletions,
    "anthropic": Messages,
    "responses": Responses,
    "ollama": OllamaChat,
}


class ClientServices(Value, frozen=True):
    """What a client gets from its runtime and its session."""

    settings: Settings
    network: Network
    session: SessionMemory
    remember: Callable[[ModelProfile], object]  # Told of a workaround, so that later clients start with it.
    meter: RequestMeter | None


class _Retries(msgspec.Struct):
    """Those of one request."""

    made: int = 0
    counted: int = 0  # Against ``llm_retries``, as those after a rate limit are not.
    give_up_at: float | None = None
    cost_usd: float = 0  # Of the tries that failed.
    refused_key: str | None = None  # The key of the try before, if that was refused.

    def patience_left(self) -> float:
        """For a rate limit, in seconds. It begins to run out when it is first asked for."""
        self.give_up_at = self.give_up_at or time.monotonic() + RATE_LIMIT_PATIENCE
        return self.give_up_at - time.monotonic()


class ModelClient:
    """Implements ``Model``. Its state changes only on the event loop."""

    def __init__(
        self, target: Target, services: ClientServices, listed_window: Future[int | None] | None = None
    ) -> None:
        profile = target.profile
        self.name = f"{target.provider.name}::{target.model}"
        self._window, self._listed_window = profile.context_window, listed_window
        self.traits = replace(profile.traits, is_priced=profile.price is not None or profile.reports_cost)
        self._services, self._settings, self._network = services, services.settings, services.network
        self._rate_limit = services.session.rate_limits.setdefault(self.name, RateLimit())
        self._transport: Transport | None = None
        self._kept_alive = False
        self._aim_at(target)

    @property
    def context_window(self) -> int | None:
        """Unknown while the server is being asked, which is no longer than the first request takes."""
        if (listed := self._listed_window) is None:
            return self._window
        return (listed.result() or self._window) if listed.done() else None

    def start(self, request: ModelRequest, stream: Stream) -> None:
        self._network.event_loop.spawn(
            lambda: self._answer(request, stream), stream.teardown, uses_anyio=False
        )

    def release(self) -> None:
        self._network.event_loop.spawn(self._release, uses_anyio=False)

    async def _release(self) -> None:
        transport, self._transport, self._kept_alive = self._transport, None, False
        self._writer = BodyWriter(self._api)
        if transport is not None:
            await self._network.disconnect(transport)

    def _aim_at(self, target: Target) -> None:
        self._target = target
        self._api = _APIS[target.profile.api](target)
        self._writer = BodyWriter(self._api)

    async def _answer(self, request: ModelRequest, stream: Stream) -> None:
        ending: ModelReply | ModelFailure
        try:
            ending = await self._ask(request, stream)
            self._count(ending.usage)
            self._warn_if_cut(ending, stream)
            if ending.explanation and ending.stop == "end_turn" and not ending.malformed:
                text = (
                    f"{self.name} ended its reply for a reason that Anvil does not know: {ending.explanation}"
                )
                self._warn_once(text, text, stream)
        except RequestError as error:
            ending = ModelFailure(self._describe(error), error.kind, error.images)
        except Exception as error:  # Whatever happens, the session must hear an ending.
            ending = ModelFailure(self._network.redact(f"{self._target.provider.name}: {explain(error)}"))
        if self._listed_window and not self._listed_window.done():  # What happens next depends on it.
            await asyncio.wrap_future(self._listed_window)
        stream.deliver(ending)

    async def _ask(self, request: ModelRequest, stream: Stream) -> ModelReply:
        retries = _Retries()
        while True:
            while wait := self._rate_limit.wait():  # Which another lane may have met.
                if (left := retries.patience_left()) <= 0:
                    break
                await asyncio.sleep(min(wait, left))
            await self._ready(stream)
            provider = await self._network.with_key(self._target.provider, retries.refused_key)
            stream.token.raise_if_cancelled()
            if request.dollars_left and request.dollars_left() <= retries.cost_usd:
                raise RequestError("the prompt has spent its limit (--max-cost-usd)")
            self._warn_of_effort(stream)
            body = self._writer.write(request)
            transport = self._transport = self._transport or self._network.connect(provider)
            sending = TimedStream(self._api, self._settings, stream)
            reused, self._kept_alive = self._kept_alive, False
            try:
                url = url_of(provider, self._api.path)
                reply = await sending.run(transport, request_to(provider, url, body, self._api.headers))
            except asyncio.CancelledError:
                self._count(sending.usage)
                raise
            except RequestError as error:
                self._count(sending.usage)
                retries.cost_usd += sending.usage.cost_usd or 0
                error.find_images(body)
                if reused and isinstance(error, StaleConnectionError):
                    continue
                if request.shown and sending.relay.has_text:
                    raise
                renews = error.advice == "key" and provider.key_command and retries.refused_key is None
                retries.refused_key = provider.key if renews else None
                if not renews and (sending.relay.has_text or not self._mend(error)):
                    await self._back_off(retries, error, stream)
            else:
                self._kept_alive = True
                if time.monotonic() >= self._rate_limit.until:
                    self._rate_limit.rounds = 0
                return self._finished(reply, len(body))

    async def _ready(self, stream: Stream) -> None:
        """Wait for what a try needs. The clocks have not started yet."""
        await wait_for(stream.unpaused)
        meter = self._services.meter
        if meter and (wait := await asyncio.to_thread(meter.admit, self.name, self.traits.is_priced)):
            await asyncio.sleep(wait)
            await asyncio.to_thread(meter.confirm)

    def _count(self, usage: Usage) -> None:
        if self._services.meter:
            self._services.meter.add(usage)

    def _mend(self, error: RequestError) -> bool:
        """Change the request so that it meets the server's objection, if that is known to be possible."""
        if isinstance(error, RefusedProviderDataError):
            return self._writer.drop_provider_data()
        profile = work_around(error, self._target.profile, self._target.provider)
        if profile == self._target.profile:
            return False
        self._services.remember(profile)
        self._aim_at(replace(self._target, profile=profile))
        return True

    async def _back_off(self, retries: _Retries, error: RequestError, stream: Stream) -> None:
        """Wait until it is time for a retry, or raise the error if there is to be none."""
        if not error.transient or not self._settings.llm_retries:
            raise error
        if error.retry_after and error.retry_after > RATE_LIMIT_PATIENCE:
            error.cause += f", with a Retry-After of {error.retry_after:.0f} s, too long to wait"
            raise error
        if isinstance(error, RateLimitError):
            delay = self._wait_for_rate_limit(retries, error, stream)
        elif retries.counted < self._settings.llm_retries:
            retries.counted += 1
            delay = retry_delay(retries.counted, error.retry_after)
        else:
            raise error
        retries.made += 1
        stream.deliver(Retrying(retries.made, delay, self._describe(error)))
        await asyncio.sleep(delay)

    def _wait_for_rate_limit(self, retries: _Retries, error: RateLimitError, stream: Stream) -> float:
        left = retries.patience_left()
        if left <= 0 or (error.retry_after or 0) > math.ceil(left):
            self._rate_limit.rounds = 0
            error.cause += (
                f", and the {'overload' if error.is_overload else 'rate limit'} has not lifted in 5 minutes"
            )
            raise error
        if not self._rate_limit.rounds:  # A warning, since a lane's other notices are not shown.
            state = "overloaded" if error.is_overload else "rate limited"
            stream.deliver(Remark("warning", f"{self.name} is {state}. Waiting for up to 5 minutes."))
        return min(self._rate_limit.extend(error.retry_after), left)

    def _finished(self, reply: ModelReply, sent_bytes: int) -> ModelReply:
        if reply.explanation:
            reply = replace(reply, explanation=self._network.redact(reply.explanation))
        if (price := self._target.profile.price) and reply.usage.cost_usd is None:
            # The server counted nothing. A guess keeps a limit on cost from being no limit.
            written = len(reply.text) + len(reply.reasoning) + sum(len(c.arguments) for c in reply.calls)
            cost = price.of(sent_bytes // _BYTES_PER_TOKEN, written // _BYTES_PER_TOKEN)
            reply = replace(reply, usage=Usage(cost_usd=cost))
        return self._writer.mark(reply)

    def _describe(self, error: RequestError) -> str:
        return error.describe(self._target.provider, self._network.redact)

    def _warn_of_effort(self, stream: Stream) -> None:
        wanted, sent = self._target.wanted_effort, self._api.effort
        if wanted and wanted != sent:
            instead = f"Using {sent}, the nearest." if sent else "It takes none, so none is sent."
            text = f"{self.name} does not take the reasoning effort {wanted}. {instead}"
            self._warn_once(text, text, stream)

    def _warn_if_cut(self, reply: ModelReply, stream: Stream) -> None:
        read, sent = reply.usage.input_tokens, self._writer.fewest_tokens
        if sent >= _SMALLEST_WINDOW and 0 < read < 0.9 * sent:
            text = (
                f"{self.name} read only {read} tokens of at least {sent}, so the server has cut the request. "
                "Raise the server's context length, and set context_window to match."
            )
            self._warn_once(f"{self.name} cuts", text, stream)

    def _warn_once(self, subject: str, text: str, stream: Stream) -> None:
        if subject not in self._services.session.warnings:
            self._services.session.warnings.add(subject)
            stream.deliver(Remark("warning", text))


class LocalModel(ModelClient):
    """The embedded server may have to be fetched and started, or started again, before a request."""

    def __init__(self, target: Target, services: ClientServices, servers: LocalServers) -> None:
        super().__init__(target, services)
        self._servers = servers

    async def _ready(self, stream: Stream) -> None:
        def report(text: str) -> None:
            stream.deliver(Remark("progress", text))

        endpoint = await self._servers.endpoint(self._target.model, report)
        self._window = endpoint.context_window
        provider = replace(self._target.provider, base_url=endpoint.base_url, key=endpoint.api_key)
        if provider != self._target.provider:
            self._aim_at(replace(self._target, provider=provider))
        await super()._ready(stream)


def work_around(error: RequestError, profile: ModelProfile, provider: Provider) -> ModelProfile:
    """The profile to try next, which is the same if nothing is known to help."""
    if (
        profile.api != provider.api == "openai"
        and provider.name == "openai"
        and error.status in (404, 405, 501)
    ):
        return _on_chat_completions(profile) if provider.has_own_url else profile
    if error.status not in (400, 422, 500):  # llama.cpp reports what a chat template raises with a 500.
        return profile
    if profile.api == "anthropic" and profile.max_output is None and "max_tokens" in error.quoted:
        return replace(profile, max_output=SAFE_MAX_OUTPUT)
    for pattern, changes in _CHANGES.items():
        if re.search(pattern, error.quoted, re.IGNORECASE):
            profile = replace(profile, **changes)
    return profile


def _on_chat_completions(profile: ModelProfile) -> ModelProfile:
    """For a proxy that has no Responses API. Behind it, tools work only with reasoning turned off."""
    efforts = ("none",) if "none" in (profile.efforts or ()) else profile.efforts
    return replace(profile, api="openai", efforts=efforts, defers_tools=False)
