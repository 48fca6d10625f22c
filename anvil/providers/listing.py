"""Asks providers which models they serve, and what each can do."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import re
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ConfigError
from anvil.core.values import Value
from anvil.providers import failures
from anvil.providers.failures import RequestError
from anvil.providers.http import TransportError
from anvil.providers.network import Network, request_to
from anvil.providers.presets import Provider
from anvil.providers.profiles import VERY_SMALL, ModelProfile, profile_of

T = TypeVar("T")

OLLAMA_WINDOW = 65_536  # What Ollama advises for agents. Its own default may be 4,096.
USABLE_WINDOW = 16_384

_SECONDS = 5
_SECONDS_FOR_OLLAMA = 15
_SECONDS_FOR_LIMITS = 2  # They are only nice to know.
_MOST_OUTPUT = 64_000
_MAX_BYTES = 16 * 1024 * 1024
_CANNOT_CHAT = re.compile(
    r"embed|rerank|whisper|tts|moderation|transcribe|minilm|\bbge-|audio|realtime|-live\b|lyria"
    r"|dall-e|\bimage(n|\b)|\bsora\b|\bveo\b|\bvideo\b|^(babbage|davinci)-",
    re.IGNORECASE,
)


class ServedModel(Value, frozen=True):
    """What a server says of one of its models. The fields from ``capabilities`` on are Ollama's alone."""

    context_window: int | None = None
    max_output: int | None = None
    capabilities: tuple[str, ...] | None = None
    chosen_window: int | None = None  # By its Modelfile, or by whoever has it loaded.
    parameters: float = 0
    is_remote: bool = False

    def can_be_agent(self, name: str) -> bool:
        calls_tools = self.capabilities is None or "tools" in self.capabilities
        return calls_tools and name.isprintable() and not _CANNOT_CHAT.search(name)

    def applied_to(
        self, profile: ModelProfile, window: int | None, environ: Mapping[str, str]
    ) -> ModelProfile:
        """The profile with what the server knows better. ``window`` is the user's setting."""
        if self.capabilities is None:
            output = self.max_output and min(self.max_output, profile.max_output or _MOST_OUTPUT)
            window = window or self.context_window or profile.context_window
            return replace(profile, context_window=window, max_output=output or profile.max_output)
        variable = environ.get("OLLAMA_CONTEXT_LENGTH", "").strip()
        chosen = self.chosen_window or 0, int(variable) if variable.isdecimal() else 0, OLLAMA_WINDOW
        window = window or next(size for size in chosen if size >= USABLE_WINDOW)
        is_very_small = self.parameters < VERY_SMALL if self.parameters else profile.traits.is_very_small
        has_vision = "vision" in self.capabilities
        return replace(
            profile,
            api="ollama",
            traits=replace(profile.traits, is_very_small=is_very_small, accepts_images=has_vision),
            context_window=min(window, self.context_window or window),
            efforts=profile.efforts if "thinking" in self.capabilities else (),
            price=None if self.is_remote else profile.price,
            streams_calls=not self.is_remote,
        )


Served = dict[str, ServedModel]


class _Model(Value, frozen=True):
    id: str
    context_length: int | None = None  # OpenRouter
    max_model_len: int | None = None  # vLLM
    max_input_tokens: int | None = None  # Anthropic
    max_tokens: Any = None


class _Page(Value, frozen=True):
    data: list[_Model] | None


class _OllamaModel(Value, frozen=True):
    """An entry of ``/api/tags`` or ``/api/ps``, or the answer of ``/api/show``."""

    name: str = ""
    remote_host: str = ""
    context_length: int | None = None
    capabilities: tuple[str, ...] | None = None
    parameters: str = ""
    details: dict[str, Any] | None = None
    model_info: dict[str, Any] | None = None


class _OllamaPage(Value, frozen=True):
    models: list[_OllamaModel] | None


class NoAnswerError(RequestError):
    """The server could not be reached, or did not answer in time."""


class _Inquiry:
    """Asks one provider for its models. Raises ``RequestError``."""

    def __init__(self, provider: Provider, network: Network) -> None:
        self._provider, self._network = provider, network

    async def run(self, seconds: float, only: str | None) -> Served:
        """List the models. Ollama describes one at a time, so ``only`` spares it the others."""
        self._provider = await self._network.keys.with_key(self._provider)
        self._transport = self._network.connect(self._provider)
        try:
            async with asyncio.timeout(seconds):
                if self._provider.name == "ollama":
                    return await self._of_ollama(only)
                return await self._of_any_server()
        except TimeoutError:
            raise NoAnswerError(f"no list of models came in {seconds:g} s", advice="address") from None
        except RequestError as error:
            error.advice = "address" if error.advice == "model" else error.advice
            raise
        finally:
            await self._network.disconnect(self._transport)

    async def _of_any_server(self) -> Served:
        is_messages = self._provider.api == "anthropic"
        prefix = "models/" if self._provider.name == "gemini" else ""
        page = await self._fetch("models?limit=1000" if is_messages else "models", _Page)
        return {
            model.id.removeprefix(prefix): ServedModel(
                _size(model.context_length or model.max_input_tokens or model.max_model_len),
                _size(model.max_tokens) if is_messages else None,
            )
            for model in page.data or ()
        }

    async def _of_ollama(self, only: str | None) -> Served:
        try:
            tags = await self._fetch("/api/tags", _OllamaPage)
        except NoAnswerError:
            raise
        except RequestError as error:
            if error.transient:
                raise NoAnswerError(error.cause, error.quoted) from None
            return await self._of_any_server()  # A proxy may pass on only Chat Completions.
        loaded = await self._details("/api/ps", _OllamaPage(None))
        windows = {model.name: model.context_length for model in loaded.models or ()}
        tagged = {tag.name: tag for tag in tags.models or ()}
        if only:  # If it is not there, it may be a name that only Ollama can resolve, or be pulled later.
            spellings = only.lower(), f"{only.lower()}:latest"
            matches = [tag for name, tag in tagged.items() if name.lower() in spellings]
            tagged = {only: matches[-1] if matches else _OllamaModel(only)}
        served = {}
        for name, tag in tagged.items():
            shown = await self._details("/api/show", tag, {"model": tag.name})
            served[name] = _described(tag, shown, windows.get(tag.name))
        return served

    async def _details(self, path: str, otherwise: T, body: object = None) -> T:
        try:
            return await self._fetch(path, type(otherwise), body)
        except RequestError:  # One damaged model must not hide the others.
            return otherwise

    async def _fetch(self, path: str, shape: type[T], body: object = None) -> T:
        request = request_to(self._provider, path, msgspec.json.encode(body) if body else b"")
        try:
            async with contextlib.aclosing(await self._transport.send(request)) as response:
                if not response.is_success:
                    raise await failures.refusal(response)
                return msgspec.json.decode(await response.read_up_to(_MAX_BYTES), type=shape, strict=False)
        except TransportError as error:
            failure = failures.unreachable(error, request.url)
            raise NoAnswerError(failure.cause, failure.quoted, advice=failure.advice) from None
        except (ValueError, RecursionError):
            raise RequestError("the answer is not a list of models", advice="address") from None


def _described(tag: _OllamaModel, shown: _OllamaModel, loaded_window: int | None) -> ServedModel:
    info, in_modelfile = shown.model_info or {}, re.search(r"(?m)^num_ctx\s+(\d{1,9})\b", shown.parameters)
    trained = info.get(f"{info.get('general.architecture')}.context_length")
    return ServedModel(
        _size(trained or (tag.details or {}).get("context_length")),
        capabilities=shown.capabilities or tag.capabilities or ("tools",),  # An old Ollama does not say.
        chosen_window=max(loaded_window or 0, int(in_modelfile[1]) if in_modelfile else 0),
        parameters=_size(info.get("general.parameter_count")) or 0,
        is_remote=bool(tag.remote_host),
    )


def _size(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None


class ServedModels:
    """What the providers of one runtime serve, for threads that may wait. It remembers what it looked up."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.listed: tuple[str, ...] = ()  # Every ``provider::name`` that ``list`` has returned.
        self._lock = threading.Lock()
        self._looked_up: dict[tuple[str, str | None], Future[Served]] = {}

    def list(self, providers: list[Provider], token: CancelToken) -> tuple[Served, list[str]]:
        """Ask for the models that can be agents.

        Returns them by ``provider::name``, each with the window that it would get, and one line on each
        configured provider that could not be asked.
        """
        asked, served, problems = {}, {}, {}
        for provider in providers:
            try:
                provider.check()
                self.network.prepare(provider)
                asked[provider] = self._ask(provider, _SECONDS, None, token)
            except ConfigError as error:
                problems[provider] = str(error)
        for provider, answer in asked.items():
            try:
                for name, model in answer.result().items():
                    if model.can_be_agent(name):
                        window = self._applied(model, profile_of(provider, name)).context_window
                        served[f"{provider.name}::{name}"] = replace(model, context_window=window)
            except RequestError as error:
                problems[provider] = error.describe(provider, self.network.redact)
        with self._lock:
            self.listed = tuple(dict.fromkeys([*self.listed, *served]))
        return served, [problems[each] for each in providers if each.configured and each in problems]

    def correct(
        self, profile: ModelProfile, provider: Provider, model: str
    ) -> tuple[ModelProfile, Future[int | None] | None]:
        """Return the profile as the server and the settings correct it, and a window that is yet to come."""
        self.network.prepare(provider)
        is_known = self.network.settings.context_window or (
            profile.context_window and not provider.has_own_url
        )
        may_ask = not (is_known or provider.is_cloud or provider.name == "local")
        if provider.name == "ollama" or (may_ask and provider.api == "anthropic"):
            # Their requests must state the model's limits.
            return self._applied(self._describe(provider, model), profile), None
        return self._applied(None, profile), self._window(provider, model) if may_ask else None

    def _applied(self, served: ServedModel | None, profile: ModelProfile) -> ModelProfile:
        window = self.network.settings.context_window
        return (served or ServedModel()).applied_to(profile, window, self.network.environ)

    def _describe(self, provider: Provider, model: str) -> ServedModel | None:
        """Wait for the server's word on a model. An Ollama that gives none could not be asked safely."""
        future = self._look_up(provider, model)
        # A remembered error is not raised again: its traceback would keep every session that asked.
        if not isinstance(error := future.exception(), RequestError):
            return future.result().get(model)
        if provider.name == "ollama" and isinstance(error, NoAnswerError):
            self._looked_up.pop((provider.name, model), None)  # The user may yet start it.
            raise ConfigError(error.describe(provider, self.network.redact))
        return None

    def _window(self, provider: Provider, model: str) -> Future[int | None]:
        """The listed window, without waiting for it. The future neither fails nor can be cancelled."""
        window: Future[int | None] = Future()
        window.set_running_or_notify_cancel()

        def take(answer: Future[Served]) -> None:
            served = None if answer.exception() else answer.result().get(model)
            window.set_result(served.context_window if served else None)

        self._look_up(provider, model).add_done_callback(take)
        return window

    def _look_up(self, provider: Provider, model: str) -> Future[Served]:
        only = model if provider.name == "ollama" else None
        seconds = _SECONDS_FOR_OLLAMA if only else _SECONDS_FOR_LIMITS
        with self._lock:
            if (future := self._looked_up.get((provider.name, only))) is None:
                future = self._looked_up[provider.name, only] = self._ask(
                    provider, seconds, only, CancelToken()
                )
            return future

    def _ask(
        self, provider: Provider, seconds: float, only: str | None, token: CancelToken
    ) -> Future[Served]:
        ask = functools.partial(_Inquiry(provider, self.network).run, seconds, only)
        return self.network.event_loop.spawn(ask, token, uses_anyio=False)
