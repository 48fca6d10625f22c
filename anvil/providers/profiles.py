"""What is known about well-known models, by name. Any other model works too, with less known about it."""

from __future__ import annotations

import re
from typing import Literal

from msgspec.structs import replace

from anvil.config.settings import Api
from anvil.core.errors import ConfigError
from anvil.core.model import ModelTraits
from anvil.core.values import Value
from anvil.providers.presets import Provider
from anvil.providers.prices import FREE, Price, list_price

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
VERY_SMALL = 3e9  # Parameters.

_USUAL = ("low", "medium", "high")
_TO_XHIGH = (*_USUAL, "xhigh")
_TO_MAX = (*_TO_XHIGH, "max")


class ModelProfile(Value, frozen=True):
    """How one family of models is asked, as one provider serves it. No API module looks at a name.

    ``workarounds`` changes some fields when a server refuses what they ask for.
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
    """Of two that are as near, the higher."""
    if profile.efforts == ("none",):  # It must be said, or the model reasons and its tools are refused.
        return "none"
    if wanted is None or profile.efforts is None:
        return wanted
    rank = EFFORTS.index(wanted)
    return min(reversed(profile.efforts), key=lambda effort: abs(EFFORTS.index(effort) - rank), default=None)


def _makers_name(model: str) -> str:
    """Without what a cloud or a gateway adds, as in ``global.anthropic.claude-opus-4-6-v1:0``."""
    name = model.rpartition("/")[2].lower()
    if found := re.search(r"claude-[a-z\d.-]+", name):
        return re.sub(r"-v\d$", "", found[0]).replace(".", "-")
    return re.sub(r"^([a-z-]+\.)?(openai|google)\.", "", name)


def _is_very_small(name: str) -> bool:
    """By a size in the name, such as ``0.6b`` or ``350m``. A ``1m`` is a window."""
    sizes = re.findall(r"(?<![a-z\d.])(?:(\d+(?:\.\d+)?)b|\d{2,3}m)(?![a-z\d])", name)
    return bool(sizes) and max(float(billions or 0) for billions in sizes) * 1e9 < VERY_SMALL


def _needs_responses(provider: Provider, name: str, effort: str | None) -> bool:
    """OpenAI's Chat Completions refuses tools while these reason, and serves no pro or codex model."""
    if provider.name != "openai":
        return False
    if re.match(r"gpt-5\.[45](?!-pro)", name):
        return bool(effort) or not provider.has_own_url
    return bool(re.match(r"gpt-(5\.[6-9]|[6-9]|5[\d.]*-(pro|codex))", name))
