"""A conversation's line to a model: one connection, and the tries of each request."""

from __future__ import annotations

import asyncio
import functools
import math
import time
from concurrent.futures import Future

import msgspec
from msgspec.structs import replace

from anvil.core.errors import explain
from anvil.core.model import ModelFailure, ModelRequest, Remark, Retrying, Stream
from anvil.core.values import ModelReply, Usage
from anvil.event_loop import wait_for
from anvil.providers.anthropic import Messages
from anvil.providers.api import Api, Target
from anvil.providers.back_off import RATE_LIMIT_PATIENCE, RateLimit, RequestMeter, SessionMemory, retry_delay
from anvil.providers.chat import ChatCompletions
from anvil.providers.failures import (
    RateLimitError,
    RefusedProviderDataError,
    RequestError,
    StaleConnectionError,
)
from anvil.providers.http import Transport
from anvil.providers.network import Network, request_to
from anvil.providers.ollama import OllamaChat
from anvil.providers.presets import Provider
from anvil.providers.profiles import work_around
from anvil.providers.responses import Responses
from anvil.providers.timed_stream import TimedStream

_SMALLEST_WINDOW = 2048
_BYTES_PER_TOKEN = 4

_APIS: dict[str, type[Api]] = {
    "openai": ChatCompletions,
    "anthropic": Messages,
    "responses": Responses,
    "ollama": OllamaChat,
}


class _Retries(msgspec.Struct):
    """The retries of one request."""

    made: int = 0
    counted: int = 0  # Against ``llm_retries``, as those after a rate limit are not.
    give_up_at: float | None = None
    cost_usd: float = 0  # Of the tries that failed.
    refused_key: str | None = None  # The key of the try before, if that was refused.

    def patience_left(self) -> float:
        """The seconds that the request may still wait for a rate limit, counted from the first call."""
        self.give_up_at = self.give_up_at or time.monotonic() + RATE_LIMIT_PATIENCE
        return self.give_up_at - time.monotonic()


class ModelClient:
    """The ``Model`` of every provider. Its state changes only on the event loop."""

    def __init__(
        self,
        target: Target,
        network: Network,
        session: SessionMemory,
        meter: RequestMeter | None,
        listed_window: Future[int | None] | None,
    ) -> None:
        self.name = f"{target.provider.name}::{target.model}"
        profile = network.workarounds.get((self.name, target.wanted_effort), target.profile)
        self._window, self._listed_window = profile.context_window, listed_window
        self.traits = replace(profile.traits, is_priced=profile.price is not None or profile.reports_cost)
        self._network, self._warnings, self._meter = network, session.warnings, meter
        self._rate_limit = session.rate_limits.setdefault(self.name, RateLimit())
        self._transport: Transport | None = None
        self._kept_alive = False
        self._aim_at(replace(target, profile=profile))

    @property
    def context_window(self) -> int | None:
        """The window. It is None while the server is being asked, which ends with the first request."""
        if (listed := self._listed_window) is None:
            return self._window
        return (listed.result() or self._window) if listed.done() else None

    def start(self, request: ModelRequest, stream: Stream) -> None:
        answer = functools.partial(self._answer, request, stream)
        self._network.event_loop.spawn(answer, stream.teardown, uses_anyio=False)

    def release(self) -> None:
        self._network.event_loop.spawn(self._release, uses_anyio=False)

    async def _release(self) -> None:
        transport, self._transport, self._kept_alive = self._transport, None, False
        self._aim_at(self._target)  # That forgets what has been encoded.
        if transport is not None:
            await self._network.disconnect(transport)

    def _aim_at(self, target: Target) -> None:
        self._target, self._api = target, _APIS[target.profile.api](target)

    async def _answer(self, request: ModelRequest, stream: Stream) -> None:
        ending: ModelReply | ModelFailure
        try:
            ending = await self._ask(request, stream)
            self._count(ending.usage)
            self._warn_if_cut(ending, stream)
            if ending.explanation and ending.stop == "end_turn" and not ending.malformed:
                text = f"ended its reply for a reason that Anvil does not know: {ending.explanation}"
                self._warn_once(stream, text)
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
            provider = await self._network.keys.with_key(await self._ready(stream), retries.refused_key)
            stream.token.raise_if_cancelled()
            if request.dollars_left and request.dollars_left() <= retries.cost_usd:
                raise RequestError("the prompt has spent its limit (--max-cost-usd)")
            self._warn_of_effort(stream)
            body = self._api.write(request)
            transport = self._transport = self._transport or self._network.connect(provider)
            sending = TimedStream(self._api, self._network.settings, stream)
            reused, self._kept_alive = self._kept_alive, False
            try:
                sent = request_to(provider, self._api.path, body, self._api.headers)
                reply = await sending.run(transport, sent)
            except asyncio.CancelledError:
                self._count(sending.reader.usage)
                raise
            except RequestError as error:
                self._count(sending.reader.usage)
                retries.cost_usd += sending.reader.usage.cost_usd or 0
                error.request_id = sending.request_id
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

    async def _ready(self, stream: Stream) -> Provider:
        """Wait for what a try needs, and return where to send it. The clocks have not started yet."""
        provider, meter = self._target.provider, self._meter
        if provider.name == "local" and self._network.local:  # It may have to be fetched and started first.
            endpoint = await self._network.local.endpoint(
                self._target.model, lambda text: stream.deliver(Remark("progress", text))
            )
            self._window = endpoint.context_window
            provider = replace(provider, base_url=endpoint.base_url, key=endpoint.api_key)
        await wait_for(stream.unpaused)
        if meter and (wait := await asyncio.to_thread(meter.admit, self.name, self.traits.is_priced)):
            await asyncio.sleep(wait)
            await asyncio.to_thread(meter.confirm)
        return provider

    def _count(self, usage: Usage) -> None:
        if self._meter:
            self._meter.add(usage)

    def _mend(self, error: RequestError) -> bool:
        """Change the request so that it meets the server's objection, if that is known to be possible."""
        if isinstance(error, RefusedProviderDataError):
            return self._api.drop_provider_data()
        profile = work_around(self._target.profile, self._target.provider, error.status, error.quoted)
        if profile == self._target.profile:
            return False
        self._network.workarounds[self.name, self._target.wanted_effort] = profile
        self._aim_at(replace(self._target, profile=profile))
        return True

    async def _back_off(self, retries: _Retries, error: RequestError, stream: Stream) -> None:
        """Wait until it is time for a retry, or raise the error if there is to be none."""
        allowed = self._network.settings.llm_retries
        if not error.transient or not allowed:
            raise error
        if error.retry_after and error.retry_after > RATE_LIMIT_PATIENCE:
            error.cause += f", with a Retry-After of {error.retry_after:.0f} s, too long to wait"
            raise error
        if isinstance(error, RateLimitError):
            delay = self._wait_for_rate_limit(retries, error, stream)
        elif retries.counted < allowed:
            retries.counted += 1
            delay = retry_delay(retries.counted, error.retry_after)
        else:
            raise error
        retries.made += 1
        stream.deliver(Retrying(retries.made, delay, self._describe(error)))
        await asyncio.sleep(delay)

    def _wait_for_rate_limit(self, retries: _Retries, error: RateLimitError, stream: Stream) -> float:
        left, is_overload = retries.patience_left(), error.status >= 500
        if left <= 0 or (error.retry_after or 0) > math.ceil(left):
            self._rate_limit.rounds = 0
            error.cause += (
                f", and the {'overload' if is_overload else 'rate limit'} has not lifted in 5 minutes"
            )
            raise error
        if not self._rate_limit.rounds:  # A warning, since a lane's other notices are not shown.
            state = "overloaded" if is_overload else "rate limited"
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
        return self._api.mark(reply)

    def _describe(self, error: RequestError) -> str:
        return error.describe(self._target.provider, self._network.redact)

    def _warn_of_effort(self, stream: Stream) -> None:
        wanted, sent = self._target.wanted_effort, self._api.effort
        if wanted and wanted != sent:
            instead = f"Using {sent}, the nearest." if sent else "It takes none, so none is sent."
            self._warn_once(stream, f"does not take the reasoning effort {wanted}. {instead}")

    def _warn_if_cut(self, reply: ModelReply, stream: Stream) -> None:
        read, sent = reply.usage.input_tokens, self._api.fewest_tokens
        if sent >= _SMALLEST_WINDOW and 0 < read < 0.9 * sent:
            text = (
                f"read only {read} tokens of at least {sent}, so the server has cut the request. "
                "Raise the server's context length, and set context_window to match."
            )
            self._warn_once(stream, text, subject="cuts")

    def _warn_once(self, stream: Stream, text: str, subject: str = "") -> None:
        """Say this of the model, unless the session has already heard this text or of this ``subject``."""
        if (key := f"{self.name} {subject or text}") not in self._warnings:
            self._warnings.add(key)
            stream.deliver(Remark("warning", f"{self.name} {text}"))
