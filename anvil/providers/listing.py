"""Asks providers which models they serve, and what each can do."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from anvil.core.values import Value
from anvil.providers import failures
from anvil.providers.failures import RequestError
from anvil.providers.http_messages import Transport, TransportError
from anvil.providers.network import Network, request_to, url_of
from anvil.providers.presets import Provider
from anvil.providers.profiles import VERY_SMALL, ModelProfile

T = TypeVar("T")

OLLAMA_WINDOW = 65_536  # What Ollama advises for agents. Its own default may be 4,096.
USABLE_WINDOW = 16_384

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

    @property
    def calls_tools(self) -> bool:
        return self.capabilities is None or "tools" in self.capabilities

    def applied_to(
        self, profile: ModelProfile, window: int | None, environ: Mapping[str, str]
    ) -> ModelProfile:
        """The profile with what the server knows better. ``window`` is the user's setting."""
        if self.capabilities is None:
            output = self.max_output and min(self.max_output, profile.max_output or _MOST_OUTPUT)
            return replace(
                profile,
                context_window=window or self.context_window or profile.context_window,
                max_output=output or profile.max_output,
            )
        variable = environ.get("OLLAMA_CONTEXT_LENGTH", "").strip()
        chosen = self.chosen_window or 0, int(variable) if variable.isdecimal() else 0, OLLAMA_WINDOW
        window = window or next(size for size in chosen if size >= USABLE_WINDOW)
        is_very_small = self.parameters < VERY_SMALL if self.parameters else profile.traits.is_very_small
        return replace(
            profile,
            api="ollama",
            traits=replace(
                profile.traits, is_very_small=is_very_small, accepts_images="vision" in self.capabilities
            ),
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


async def served_by(provider: Provider, network: Network, seconds: float, only: str | None = None) -> Served:
    """Raises ``RequestError``. Ollama describes one model at a time, so ``only`` spares it the others."""
    provider = await network.with_key(provider)
    transport = network.connect(provider)
    inquiry = _Inquiry(provider, transport)
    try:
        async with asyncio.timeout(seconds):
            return await (inquiry.of_ollama(only) if provider.name == "ollama" else inquiry.of_any_server())
    except TimeoutError:
        raise NoAnswerError(f"no list of models came in {seconds:g} s", advice="address") from None
    except RequestError as error:
        error.advice = "address" if error.advice == "model" else error.advice
        raise
    finally:
        await network.disconnect(transport)


def can_chat(name: str, model: ServedModel) -> bool:
    return name.isprintable() and model.calls_tools and not _CANNOT_CHAT.search(name)


class _Inquiry:
    def __init__(self, provider: Provider, transport: Transport) -> None:
        self._provider, self._transport = provider, transport

    async def of_any_server(self) -> Served:
        is_messages = self._provider.api == "anthropic"
        prefix = "models/" if self._provider.name == "gemini" else ""
        return {
            model.id.removeprefix(prefix): ServedModel(
                _size(model.context_length or model.max_input_tokens or model.max_model_len),
                _size(model.max_tokens) if is_messages else None,
            )
            for model in (await self._fetch("models", _Page, limit=is_messages)).data or ()
        }

    async def of_ollama(self, only: str | None) -> Served:
        try:
            tags = await self._fetch("/api/tags", _OllamaPage)
        except NoAnswerError:
            raise
        except RequestError as error:
            if error.transient:
                raise NoAnswerError(error.cause, error.quoted) from None
            return await self.of_any_server()  # A proxy may pass on only Chat Completions.
        loaded = await self._details("/api/ps", _OllamaPage(None))
        windows = {model.name: model.context_length for model in loaded.models or ()}
        served = {}
        for tag in tags.models or ():
            if only is None or tag.name.lower() in (only.lower(), f"{only.lower()}:latest"):
                shown = await self._details("/api/show", tag, {"model": tag.name})
                served[only or tag.name] = _described(tag, shown, windows.get(tag.name))
        if only and not served:  # It may be a name that only Ollama can resolve, or one that is pulled later.
            tag = _OllamaModel(only)
            served[only] = _described(tag, await self._details("/api/show", tag, {"model": only}), None)
        return served

    async def _details(self, path: str, otherwise: T, body: object = None) -> T:
        try:
            return await self._fetch(path, type(otherwise), body)
        except RequestError:  # One damaged model must not hide the others.
            return otherwise

    async def _fetch(self, path: str, shape: type[T], body: object = None, *, limit: bool = False) -> T:
        url = url_of(self._provider, path)
        url = msgspec.structs.replace(url, query=f"{url.query}&limit=1000".lstrip("&")) if limit else url
        request = request_to(self._provider, url, msgspec.json.encode(body) if body else None)
        try:
            async with contextlib.aclosing(await self._transport.send(request)) as response:
                if not response.is_success:
                    raise await failures.refusal(response)
                return msgspec.json.decode(await response.read_up_to(_MAX_BYTES), type=shape, strict=False)
        except TransportError as error:
            failure = failures.unreachable(error, url)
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
