"""What is known of well-known models by their names: what each costs, and how it is to be asked.

Any other model works too, with less known about it.
"""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Mapping
from typing import Literal

from msgspec.structs import replace

from anvil.config.settings import Api, PriceSettings
from anvil.core.errors import ConfigError
from anvil.core.model import ModelTraits
from anvil.core.values import Value
from anvil.providers.presets import Provider


class Price(Value, frozen=True):
    """Dollars for a million tokens. A rate for the cache that is None is the rate for plain input.

    A request of more than ``long_from`` tokens of input pays ``long_factors`` times for input and output.
    From the UTC date ``rises_on``, every rate is ``rise`` times as high. If there are ``peak_hours``, in UTC
    on weekdays, all other hours cost half. ``factor`` is what a cloud adds.
    """

    input: float
    output: float
    cached_input: float | None = None
    cache_write: float | None = None
    long_from: int = 0
    long_factors: tuple[float, float] = (2, 1.5)
    rises_on: str = ""
    rise: float = 1
    peak_hours: tuple[int, ...] = ()
    factor: float = 1

    def of(self, read: int, written: int, cached: int = 0, stored: int = 0) -> float:
        """The cost of one request. ``read`` includes the tokens taken from the cache and stored in it."""
        for_input = (
            max(read - cached - stored, 0) * self.input
            + cached * (self.input if self.cached_input is None else self.cached_input)
            + stored * (self.input if self.cache_write is None else self.cache_write)
        )
        on_input, on_output = self.long_factors if 0 < self.long_from < read else (1, 1)
        now = time.gmtime(time.time())
        factor = self.factor * (self.rise if time.strftime("%Y-%m-%d", now) >= self.rises_on else 1)
        if self.peak_hours and (now.tm_wday > 4 or now.tm_hour not in self.peak_hours):
            factor /= 2
        return round(factor * (for_input * on_input + written * self.output * on_output) / 1e6, 12)


FREE = Price(0, 0)
_DEEPSEEK_PEAK = (1, 2, 3, 6, 7, 8, 9)


def _claude(read: float, cached: float, long_from: int = 0) -> Price:
    return Price(read, 5 * read, cached, 1.25 * read, long_from, (5, 5))


def _gpt(read: float, written: float, cached: float) -> Price:
    """The price of GPT-5.6 or a later one, which charge for writing to the cache."""
    return Price(read, written, cached, 1.25 * read, 272_000)


# A pattern covers a whole name, so that a new model has no price rather than that of an older one.
_PRICES = {
    r"claude-(fable|mythos)-5-2": _claude(8, 0.2),
    r"claude-(fable|mythos)-5-1": _claude(10, 0.25),
    r"claude-(fable|mythos)-5": _claude(10, 1),
    r"claude-opus-5-[56]": _claude(4, 0.2),
    r"claude-opus-(5|4-[5-8])": _claude(5, 0.5),
    r"claude-sonnet-5-[56]": _claude(2, 0.1),
    r"claude-sonnet-5": _claude(2, 0.2),
    r"claude-sonnet-4-[56]": _claude(3, 0.3),
    r"claude-haiku-5-5": _claude(0.1, 0.01, 100_000),
    r"claude-haiku-4-5": _claude(1, 0.1),
    r"gpt-6\.[23]-astra": _gpt(8, 40, 0.4),
    r"gpt-6\.[12]-sol": _gpt(2, 10, 0.1),
    r"gpt-6\.1-terra": _gpt(1, 5, 0.05),
    r"gpt-6-astra": _gpt(10, 50, 1),
    r"gpt-6-sol": _gpt(2, 10, 0.2),
    r"gpt-6-luna": _gpt(0.1, 0.5, 0.01),
    r"gpt-5\.6(-sol)?": _gpt(5, 30, 0.5),
    r"gpt-5\.6-terra": _gpt(2, 12, 0.2),
    r"gpt-5\.6-luna": _gpt(0.2, 1.2, 0.02),
    r"gpt-5\.5": Price(5, 30, 0.5, long_from=272_000),
    r"gpt-5\.4": Price(2.5, 15, 0.25, long_from=272_000),
    r"gpt-5\.[45]-pro": Price(30, 180, long_from=272_000),
    r"gpt-5\.2-pro": Price(21, 168),
    r"gpt-5-pro": Price(15, 120),
    r"gpt-5\.4-mini": Price(0.75, 4.5, 0.075),
    r"gpt-5\.4-nano": Price(0.2, 1.25, 0.02),
    r"gpt-5\.2|gpt-5\.3-codex": Price(1.75, 14, 0.175),
    r"gpt-5(\.1)?": Price(1.25, 10, 0.125),
    r"gpt-5-mini": Price(0.25, 2, 0.025),
    r"gpt-4\.1|o3": Price(2, 8, 0.5),
    r"gpt-4\.1-mini": Price(0.4, 1.6, 0.1),
    r"gpt-4o": Price(2.5, 10, 1.25),
    r"gpt-4o-mini": Price(0.15, 0.6, 0.075),
    r"gemini-(pro-latest|3\.1-pro-preview)": Price(2, 12, 0.2, long_from=200_000),
    r"gemini-(flash-latest|3\.[678]-flash)": Price(0.75, 3.75, 0.075, rises_on="2027-01-01", rise=2),
    r"gemini-3\.5-flash": Price(1.5, 9, 0.15),
    r"gemini-(flash-lite-latest|3\.5-flash-lite|2\.5-flash)": Price(0.3, 2.5, 0.03),
    r"gemini-4-(argon|carbon)": Price(4, 20, 0.2),
    r"gemini-4-neon": Price(3, 15, 0.15),
    r"gemini-4-hydrogen": Price(1.5, 7.5, 0.075),
    r"deepseek-(v4-)?flash": Price(0.3, 1.2, 0.006, peak_hours=_DEEPSEEK_PEAK),
    r"deepseek-v4-pro": Price(1.32, 3.96, 0.044, peak_hours=_DEEPSEEK_PEAK),
}


def list_price(name: str) -> Price | None:
    """The price of a model under its maker's name for it, with or without a date."""
    name = re.sub(r"-20\d\d-?\d\d-?\d\d$", "", name)
    maker = name.partition("-")[0]  # Only that maker's patterns need to be compiled.
    for pattern, price in _PRICES.items():
        if maker in pattern and re.fullmatch(pattern, name):
            return price
    return None


def own_prices(written: Mapping[str, PriceSettings], providers: Collection[str]) -> dict[str, Price]:
    """The config's ``prices``, by ``provider::name``. One for ``openai`` serves ``responses``, and back."""
    prices: dict[str, Price] = {}
    for key, rates in written.items():
        head, _, model = (part.strip() for part in key.partition("::"))
        provider = head if head in providers else head.lower()
        if not model or provider not in providers:
            known = ", ".join(providers)
            raise ConfigError(f"prices: {key!r} must be provider::name. The providers are {known}.")
        price = Price(rates.input, rates.output, rates.cached_input, rates.cache_write)
        prices[f"{provider}::{model}"] = price
        if twin := {"openai": "responses", "responses": "openai"}.get(provider):
            prices.setdefault(f"{twin}::{model}", price)
    return prices


EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
VERY_SMALL = 3e9  # Parameters.
_SAFE_MAX_OUTPUT = 8192

_USUAL = ("low", "medium", "high")
_TO_XHIGH = (*_USUAL, "xhigh")
_TO_MAX = (*_TO_XHIGH, "max")


class ModelProfile(Value, frozen=True):
    """How one family of models is asked, as one provider serves it. No API module looks at a name.

    ``work_around`` changes some fields when a server refuses what they ask for.
    """

    traits: ModelTraits = ModelTraits()
    context_window: int | None = None  # Tokens of input.
    efforts: tuple[str, ...] | None = None  # None where it is not known whether the model reasons.
    max_output: int | None = None  # Only the Messages API demands it.
    api: Api | Literal["ollama"] = "openai"
    price: Price | None = None
    temperature: float | None = None
    adaptive: bool = False  # A Claude model that takes an effort rather than a budget of thinking tokens.
    streams_calls: bool = True  # Ask the server not to hold a call back until it is whole.
    summarizes_reasoning: bool = True
    has_developer_role: bool = True
    alternates_roles: bool = False
    caches_on_request: bool = False  # Chat Completions must carry ``cache_control``.
    nests_effort: bool = False  # It goes in ``reasoning``, not in ``reasoning_effort``.
    reports_cost: bool = False
    needs_signed_calls: bool = False
    needs_reasoning_with_calls: bool = False
    caches_for_an_hour: bool = False
    takes_breakpoints: bool = False  # Responses must mark the end of what lanes share.
    defers_tools: bool = False  # A tool can join in the middle of a conversation, which keeps its prefix.
    binds_reasoning: bool = False  # It refuses reasoning once anything before that has changed.


_CLAUDE, _GPT, _GEMINI = (ModelTraits(name, accepts_images=True) for name in ("claude", "gpt", "gemini"))

_NEW_GPT = ModelProfile(_GPT, 272_000, _TO_MAX, takes_breakpoints=True, defers_tools=True)
_NEW_CLAUDE = ModelProfile(_CLAUDE, 1_000_000, _TO_MAX, 64_000, adaptive=True, defers_tools=True)

# The first match wins. GPT-5.4 and later, and Haiku 5.5, take more tokens, but at several times the price.
_FAMILIES = {
    r"gpt-[\d.]+-chat": ModelProfile(_GPT, 128_000, ()),
    r"gpt-5\.\d-pro": ModelProfile(_GPT, 272_000, ("medium", "high", "xhigh")),
    r"gpt-5-pro": ModelProfile(_GPT, 272_000, ("high",)),
    r"gpt-(5\.[6-9]|6-(sol|luna)|6\.1-terra)": replace(_NEW_GPT, efforts=("none", *_TO_MAX)),
    r"gpt-[6-9]": _NEW_GPT,
    r"gpt-5\.[2-5]": ModelProfile(_GPT, 272_000, ("none", *_TO_XHIGH)),
    r"gpt-5(\.1|-codex)": ModelProfile(_GPT, 272_000, _USUAL),
    r"gpt-5": ModelProfile(_GPT, 272_000, ("minimal", *_USUAL)),
    r"gpt-4\.1": ModelProfile(_GPT, 1_000_000, ()),
    r"gpt-4o": ModelProfile(_GPT, 128_000, ()),
    r"gpt-oss": ModelProfile(ModelTraits("gpt", accepts_images=False), None, _USUAL),
    r"o[134]\b": ModelProfile(ModelTraits("gpt"), 200_000, _USUAL),
    r"claude-3": ModelProfile(_CLAUDE, 200_000, (), 4096),
    r"claude-haiku-5-5\b": replace(_NEW_CLAUDE, context_window=100_000, binds_reasoning=True),
    r"claude-[a-z]+-[5-9]\b": replace(_NEW_CLAUDE, binds_reasoning=True),
    r"claude-[a-z]+-4-[7-9]\b": _NEW_CLAUDE,
    r"claude-[a-z]+-4-6\b": replace(_NEW_CLAUDE, efforts=(*_USUAL, "max")),
    r"claude-([a-z]+-)?4": ModelProfile(_CLAUDE, 200_000, ("none", *_USUAL), 32_000),
    r"claude|(opus|sonnet|haiku)\b": ModelProfile(_CLAUDE, 200_000),  # A gateway's alias.
    r"gemini-4-hydrogen": ModelProfile(_GEMINI, 1_000_000, _TO_XHIGH),
    r"gemini-": ModelProfile(_GEMINI, 1_000_000, _USUAL),
    r"deepseek-(flash|v4)": ModelProfile(ModelTraits("deepseek"), 1_000_000, ("low", "high", "max")),
}


# What to change when a server's refusal matches. Each sets a field one way only, so no request goes round.
_WORKAROUNDS = {
    r"reasoning\.summary|reasoning summaries": ("summarizes_reasoning", False),
    r"cache_control": ("caches_on_request", False),
    r"prompt_cache_breakpoint": ("takes_breakpoints", False),
    r"defer_loading|tool_reference|additional_tools": ("defers_tools", False),
    r"extra_content": ("needs_signed_calls", False),
    r"reasoning_content.{0,40}(unsupported|not permitted)": ("needs_reasoning_with_calls", False),
    r"eager_input_streaming|logprobs": ("streams_calls", False),
    r"thinking\.type\.adaptive": ("adaptive", True),
    r"unexpected message role|role.{0,40}developer|developer.{0,20}role": ("has_developer_role", False),
    r"(must|should) alternate|unexpected role .?user.? after role|successive user": (
        "alternates_roles",
        True,
    ),
}


def profile_of(provider: Provider, model: str, effort: str | None = None) -> ModelProfile:
    """Return what a model needs and costs. That follows its name, whichever provider or gateway serves it."""
    name = _makers_name(provider.real_name(model))
    known = next((family for pattern, family in _FAMILIES.items() if re.match(pattern, name)), None)
    family = known or ModelProfile(ModelTraits(is_very_small=_is_very_small(name)))
    match provider.name:
        case "local":
            traits = replace(family.traits, accepts_images=False)
            return ModelProfile(traits, efforts=(), price=FREE, temperature=0)
        case "ollama":  # Its window is a setting of the server, whatever the model could take.
            price = None if name.endswith((":cloud", "-cloud")) else FREE
            return ModelProfile(family.traits, efforts=family.efforts, price=price)
        case "openrouter":
            may_be_claude = family.traits.family == "claude" or model.startswith("openrouter/")
            return replace(
                family,
                price=list_price(name),
                caches_on_request=may_be_claude,
                nests_effort=True,
                reports_cost=True,
                defers_tools=False,
            )
    api, price = "responses" if _needs_responses(provider, name, effort) else provider.api, list_price(name)
    names = (provider.name, family.traits.family)
    return replace(
        family,
        api=api,
        price=price and replace(price, factor=provider.price_factor),
        caches_on_request="claude" in names,
        needs_signed_calls="gemini" in names,
        needs_reasoning_with_calls="deepseek" in names,
        defers_tools=family.defers_tools and api == ("anthropic" if "claude" in names else "responses"),
    )


def work_around(profile: ModelProfile, provider: Provider, status: int, refusal: str) -> ModelProfile:
    """The profile to try after a server's refusal, which is the same if nothing is known to help."""
    is_rerouted = provider.name == "openai" and profile.api != "openai"
    if is_rerouted and provider.has_own_url and status in (404, 405, 501):
        # It is a proxy that has no Responses API. Behind it, tools work only with reasoning turned off.
        efforts = ("none",) if "none" in (profile.efforts or ()) else profile.efforts
        return replace(profile, api="openai", efforts=efforts, defers_tools=False)
    if status not in (400, 422, 500):  # llama.cpp reports what a chat template raises with a 500.
        return profile
    if profile.api == "anthropic" and profile.max_output is None and "max_tokens" in refusal:
        return replace(profile, max_output=_SAFE_MAX_OUTPUT)
    changes = dict(change for pattern, change in _WORKAROUNDS.items() if re.search(pattern, refusal, re.I))
    return replace(profile, **changes)


def with_hour_cache(profile: ModelProfile) -> ModelProfile:
    """Have Claude keep its cache for an hour, for which a write costs twice as much as plain input."""
    if not profile.caches_on_request and profile.api != "anthropic":
        return profile
    price = profile.price and replace(profile.price, cache_write=2 * profile.price.input)
    return replace(profile, caches_for_an_hour=True, price=price)


def checked_effort(effort: str | None) -> str | None:
    if effort and effort not in EFFORTS:
        raise ConfigError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r}.")
    return effort


def nearest_effort(profile: ModelProfile, wanted: str | None) -> str | None:
    """The nearest effort that the model takes. Of two that are as near, it is the higher."""
    if profile.efforts == ("none",):  # It must be said, or the model reasons and its tools are refused.
        return "none"
    if wanted is None or profile.efforts is None:
        return wanted
    rank = EFFORTS.index(wanted)
    return min(reversed(profile.efforts), key=lambda effort: abs(EFFORTS.index(effort) - rank), default=None)


def _makers_name(model: str) -> str:
    """The name without what a cloud or a gateway adds, as in ``global.anthropic.claude-opus-4-6-v1:0``."""
    name = model.rpartition("/")[2].lower()
    if found := re.search(r"claude-[a-z\d.-]+", name):
        return re.sub(r"-v\d$", "", found[0]).replace(".", "-")
    return re.sub(r"^([a-z-]+\.)?(openai|google)\.", "", name)


def _is_very_small(name: str) -> bool:
    """Judge by a size in the name, such as ``0.6b`` or ``350m``. A ``1m`` is a window."""
    sizes = re.findall(r"(?<![a-z\d.])(?:(\d+(?:\.\d+)?)b|\d{2,3}m)(?![a-z\d])", name)
    return bool(sizes) and max(float(billions or 0) for billions in sizes) * 1e9 < VERY_SMALL


def _needs_responses(provider: Provider, name: str, effort: str | None) -> bool:
    """Whether Chat Completions lacks OpenAI's model (pro, codex), or refuses tools while that reasons."""
    if provider.name != "openai":
        return False
    if re.match(r"gpt-5\.[45](?!-pro)", name):
        return bool(effort) or not provider.has_own_url
    return bool(re.match(r"gpt-(5\.[6-9]|[6-9]|5[\d.]*-(pro|codex))", name))
