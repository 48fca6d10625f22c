"""Why a request failed, whether to try again, and what the user can change."""

from __future__ import annotations

import contextlib
import json
import os
import re
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from anvil.core.errors import printable_line
from anvil.core.model import FailureKind
from anvil.providers.http import Response, TransportError, Url
from anvil.providers.presets import PRESETS, Provider

MAX_ERROR_BYTES = 64 * 1024
_MAX_QUOTED = 500

# These patterns are compiled when a request first fails, and ignore case.
_OVERFLOW = (
    r"context[ _](length|size|window|limit)[ _](has been |is )?exceeded"  # OpenAI, llama.cpp
    r"|maximum (context|prompt|model) length"  # OpenAI, DeepSeek, OpenRouter, vLLM, xAI
    r"|exceed.{0,40}context[ _](length|size|window|limit)"  # Responses, Anthropic, llama.cpp, Ollama
    r"|(prompt|input) (is )?too long|request_too_large"  # Anthropic, Bedrock
    r"|input token count.{0,40}exceeds"  # Gemini
    r"|reduce the length of the (messages|input)|exceeded model token limit"  # Groq, Moonshot
    r"|(greater|longer|larger) than the.{0,20}context (length|size)"  # LM Studio, SGLang
    r"|with context length of only|while limit is"  # Older LM Studio, Cerebras
    r"|context window exceeds limit|token count of \d+ exceeds the limit"  # MiniMax, Copilot
    r"|max_new_tokens. must be|maximum (allowed )?input length|input tokens exceed"  # TGI, OpenRouter, OpenAI
    r"|maximum context limit|exceeds the maximum number of tokens|range of input length"  # Also Qwen
)

# llama.cpp says so with a 500, and OpenRouter with a 404.
_NO_IMAGES = r"image input is not supported|no endpoints found that support image"

# These come as a 429 or a 400, and no wait helps.
_EMPTY_ACCOUNT = (
    r"insufficient[ _](quota|balance|credits)|credit[ _]balance|(spend|usage|hard)_limit_(reached|exceeded)"
    r"|reached your specified.{0,40}usage limits|billing_error|quotaId.{0,60}PerDay"
)

_FILTERED = (
    r"content[ _](filter|policy|management)|ResponsibleAIPolicyViolation"  # Azure, OpenAI, Anthropic
    r"|safety system|violating our usage polic|(cyber|bio)_policy"  # OpenAI
    r"|Content Exists Risk|data_?inspection_?failed|requires moderation"  # DeepSeek, Qwen, OpenRouter
)

_BROKEN_SEAL = (
    r"invalid .?signature.? in .?thinking|invalid_encrypted_content|corrupted thought signature"
    r"|block is bound to a different conversation"
)

_BAD_KEY = r"valid api.key|api.key.(is.)?(not.|in)valid|expired.?token|token.{0,30}expired"
_REQUEST_IDS = ("x-request-id", "request-id", "x-amzn-requestid", "apim-request-id")

# An error inside a stream has no status of its own. Every code that names an image is a 400.
_STATUS_OF_TYPE = {
    "invalid_prompt": 400,
    "slow_down": 429,
    "invalid_request_error": 400,
    "authentication_error": 401,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "too_many_requests": 429,
    "api_error": 500,
    "server_error": 500,
    "server_is_overloaded": 503,
    "timeout_error": 504,
    "overloaded_error": 529,
}

Advice = Literal[
    "address", "key", "model", "window", "api", "tools", "memory", "account", "idle", "stall", "proxy"
]

_ADVICE: dict[Advice | None, str] = {
    "window": "Shorten the request, or set context_window to the model's real window.",
    "api": "Choose the model as responses::NAME.",
    "tools": "Choose a model that can call tools; `anvil models` lists only those.",
    "memory": "Lower --context-window, or choose a smaller model.",
    "account": "Waiting will not help: check the account's credit and limits.",
    "proxy": "Check the proxy's address and password in HTTPS_PROXY, "
    "HTTP_PROXY or ALL_PROXY, or set NO_PROXY.",
    "idle": "If the model needs longer, raise --llm-idle-timeout-secs.",
    "stall": "If the model needs longer, raise --llm-stall-timeout-secs.",
}


class RequestError(Exception):
    """One try failed. ``quoted`` is the server's own wording, which may hold anything."""

    status = 0
    request_id = ""
    retry_after: float | None = None
    blamed: Sequence[str] = ()  # Places in the request, as in ``messages.2.content.0``.
    images: tuple[str, ...] = ()

    def __init__(
        self,
        cause: str,
        quoted: str = "",
        *,
        kind: FailureKind = "other",
        advice: Advice | None = None,
        transient: bool = False,
    ) -> None:
        super().__init__(cause)
        self.cause, self.quoted, self.kind = cause, quoted, kind
        self.advice, self.transient = advice, transient

    def find_images(self, body: bytes) -> None:
        """Look up the images at the places that the provider blamed."""
        request = json.loads(body) if self.blamed else None
        for path in self.blamed:
            with contextlib.suppress(LookupError, TypeError):
                found: Any = request
                for step in path.split("."):
                    found = found[int(step) if step.isdigit() else step]
                self.images += (found["source"]["data"],)

    def describe(self, provider: Provider, redact: Callable[[str], str]) -> str:
        """The error as one printable line. Keys are redacted first, or the cut could leave half of one."""
        quoted = printable_line(redact(self.quoted))
        if len(quoted) > _MAX_QUOTED:
            quoted = quoted[:_MAX_QUOTED] + "…"
        line = ": ".join(filter(None, (provider.name, self.cause, quoted))).removesuffix(".")
        if self.request_id:
            line += f" (request id {printable_line(redact(self.request_id))[:100]})"
        return f"{line}. {self._advise(provider)}".rstrip()

    def _advise(self, provider: Provider) -> str:
        match self.advice:
            case "key" if provider.key_command:
                return f"Check the key that providers.{provider.name}.api_key_command prints."
            case "key" if provider.headers.values and not provider.key_variable:
                return f"Check providers.{provider.name}.headers."
            case "key":
                return f"Check {provider.key_variable or 'api_key_env, which is not set for this provider'}."
            case "model" if provider.is_cloud:
                return f"Check --model and {provider.url_setting}."
            case "model":
                address = f" and {_address(provider)}" if provider.has_own_url else ""
                return f"Check --model{address}; `anvil models` lists the names."
            case "address" if provider.url_setting:
                return f"Check {_address(provider)}, and that the server is running."
            case "api" if provider.name not in PRESETS:
                return f"Set providers.{provider.name}.api to responses."
        return _ADVICE.get(self.advice, "")


def _address(provider: Provider) -> str:
    lacks_version = provider.api != "anthropic" and "/v1" not in provider.base_url
    return f"{provider.url_setting}{' (it usually ends in /v1)' if lacks_version else ''}"


class StaleConnectionError(RequestError):
    """The server hung up before it answered, as it may on a connection that had been idle."""


class RateLimitError(RequestError):
    """The account has asked for too much too quickly, or the service is overloaded. It passes."""


class RefusedProviderDataError(RequestError):
    """The provider disowns reasoning that it signed, as it may after a summary or a change of key."""


async def refusal(response: Response) -> RequestError:
    """The error in a response whose status is not a success."""
    body = b""
    with contextlib.suppress(TransportError):  # The status says enough.
        body = await response.read_up_to(MAX_ERROR_BYTES)
    text = body.decode(errors="replace")
    if 300 <= response.status < 400:
        text = f"a redirect to {response.headers.get('location')} is not followed"
    error = _classify(f"HTTP {response.status}", text, response.status)
    retry_after = _retry_after(response.headers)
    if response.status == 402 and retry_after is not None:  # OpenRouter's budget for requests in flight.
        error = RateLimitError(error.cause, error.quoted, transient=True)
    error.retry_after = retry_after or error.retry_after
    if (verdict := response.headers.get("x-should-retry")) in ("true", "false"):
        error.transient = verdict == "true" and error.advice != "account" and error.kind != "stopped"
    return error


def request_id(response: Response) -> str:
    """Return the id by which the service's support can find the request."""
    return next((response.headers[name] for name in _REQUEST_IDS if name in response.headers), "")


def reported(text: str) -> RequestError:
    """The error that a server sent after it had answered 200."""
    return _classify("the server reported an error", text[:MAX_ERROR_BYTES])


def not_a_stream(start: bytes) -> RequestError:
    error = _classify("the answer is not an event stream", start.decode(errors="replace"))
    error.advice = error.advice or "address"
    return error


def unreachable(error: TransportError, url: Url) -> RequestError:
    """Describe a failure below HTTP. Its own message may be empty, so look for the one beneath it."""
    root: BaseException = error
    while beneath := root.__cause__ or root.__context__:
        root = beneath.exceptions[0] if isinstance(beneath, ExceptionGroup) else beneath
    detail = os.strerror(root.errno) if isinstance(root, ConnectionError) and root.errno else str(error)
    host = url.netloc
    if isinstance(root, ssl.SSLCertVerificationError):
        return RequestError(f"the certificate of {host} is not trusted (see SSL_CERT_FILE)", detail)
    if error.kind == "proxy":
        detail = str(error.__cause__ or "") if detail == str(error) else detail
        cause = f"cannot connect to {host} through the proxy {error}"
        is_refusal = re.match(r"40[137]", detail)
        return RequestError(cause, detail or "timed out", advice="proxy", transient=not is_refusal)
    if error.kind == "connect":
        cause = f"cannot connect to {host}"
        return RequestError(cause, detail or "timed out", advice="address", transient=True)
    return RequestError(f"the connection to {host} was lost", detail, transient=True)


def _classify(cause: str, text: str, status: int = 0) -> RequestError:
    message, named_status = _read_error(text)
    status = status or named_status
    error = _error_for(cause, message, text, status)
    error.status = status
    error.blamed = re.findall(r'"(messages\.\d{1,9}(?:\.content\.\d{1,9})+)"', text)
    # Gemini, also inside OpenRouter's.
    if delay := re.search(r'retryDelay\\?":\s*\\?"(\d{1,9}(\.\d+)?)s', text):
        error.retry_after = float(delay[1])
    return error


def _error_for(cause: str, message: str, text: str, status: int) -> RequestError:
    if "misalignment_policy_violation" in text:
        why = re.search(r'"detailed_explanation":\s*"((?:[^"\\]|\\.)*)', text)
        return RequestError(cause, f"{message} {why[1]}" if why else message, kind="stopped")
    if status == 402 or re.search(_EMPTY_ACCOUNT, text, re.IGNORECASE):
        return RequestError(cause, message, advice="account")
    if status == 429 and "request too large" not in message.lower():  # That would never fit in a minute.
        return RateLimitError(cause, message, transient=True)
    if (status == 413 or "request_too_large" in text) and not re.search("(?i)token|context", message):
        return RequestError(cause, message, kind="too_large")
    if status in (413, 429) or re.search(_OVERFLOW, text, re.IGNORECASE):
        return RequestError(cause, message, kind="overflow", advice="window")
    if re.search(_NO_IMAGES, text, re.IGNORECASE):
        return RequestError(cause, message, kind="rejected")
    if "does not support tools" in message:
        return RequestError(cause, message, advice="tools")
    if "requires more system memory" in message:
        return RequestError(cause, message, advice="memory")
    if status in (503, 529):
        return RateLimitError(cause, message, transient=True)
    if status in (408, 409) or status >= 500:
        return RequestError(cause, message, transient=True)
    if re.search(_FILTERED, text, re.IGNORECASE):
        return RequestError(cause, message, kind="filtered")
    if re.search(_BROKEN_SEAL, text, re.IGNORECASE):
        return RefusedProviderDataError(cause, message, kind="rejected")
    if status in (401, 403) or re.search(_BAD_KEY, message, re.IGNORECASE):
        return RequestError(cause, message, advice="key")
    if status == 404 or re.search(r"(?i)(valid|unknown) model|model.{0,80}not.(exist|found)", text):
        return RequestError(cause, message, advice="model")
    if status in (400, 415, 422):
        advice: Advice | None = "api" if "/v1/responses" in text else None
        return RequestError(cause, message, kind="rejected", advice=advice)
    return RequestError(cause, message, advice="address" if 300 <= status < 400 or status == 405 else None)


def _read_error(text: str) -> tuple[str, int]:
    """The message in an error body of any of the usual shapes, and the status that it implies, or 0."""
    try:
        error: Any = json.loads(text)
    except (ValueError, RecursionError):
        if not text.lstrip().startswith("<"):
            return text, 0
        title = re.search(r"(?i)<title>([^<]*)", text)
        return "an HTML page" + (f" ({title[1].strip()})" if title else ""), 0
    if isinstance(error, list) and error:  # Gemini
        error = error[0]
    while isinstance(error, dict) and (inner := error.get("error") or error.get("response")):
        if isinstance(inner, str) and error.get("message"):
            break
        error = inner
    if not isinstance(error, dict):
        return str(error), 0
    message = str(error.get("message") or error.get("detail") or text)
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):  # OpenRouter
        message += f": {metadata['raw']}"
    code = str(error.get("code"))
    if re.fullmatch(r"[45]\d\d", code):
        return message, int(code)
    if "image" in code.split("_"):
        return f"{message} ({code})", 400
    return message, _STATUS_OF_TYPE.get(code) or _STATUS_OF_TYPE.get(str(error.get("type")), 0)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) / per_second
    if not value:
        return None
    import email.utils  # It takes a few milliseconds, and a date is rare here.

    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(value):
            return max(0, email.utils.mktime_tz(date) - time.time())
    return None
