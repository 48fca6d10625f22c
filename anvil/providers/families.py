"""What is known about well-known models, by name. Any other model works too, with less known about it."""

from __future__ import annotations

import re

from actors.records import Value
from anvil.providers.presets import Provider

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL = ("low", "medium", "high")


class Family(Value, frozen=True):
    window: int | None = None  # Tokens of input.
    efforts: tuple[str, ...] | None = None  # None where it is not known whether the model reasons.
    max_output: int = 8192  # Only the Messages API demands it.
    adaptive: bool = False  # A Claude model that takes an effort rather than a budget of thinking tokens.
    default_effort: str | None = None


# The first match wins.
_FAMILIES = {
    r"gpt-[\d.]+-chat": Family(128_000, ()),
    r"gpt-(5\.[2-9]|[6-9])": Family(272_000, (*_USUAL, "xhigh")),
    r"gpt-5": Family(272_000, _USUAL),
    r"gpt-4\.1": Family(1_000_000, ()),
    r"gpt-4o": Family(128_000, ()),
    r"gpt-oss": Family(None, _USUAL),
    r"o[134]\b": Family(200_000, _USUAL),
    r"claude-3": Family(200_000, (), 4096),
    r"claude-[a-z]+-4[.-]6": Family(1_000_000, (*_USUAL, "max"), 64_000, adaptive=True),
    r"claude-[a-z]+-(4[.-][7-9]|[5-9])": Family(1_000_000, (*_USUAL, "xhigh", "max"), 64_000, adaptive=True),
    r"claude-": Family(200_000, _USUAL, 32_000),
    r"gemini-": Family(1_000_000, _USUAL),
    r"deepseek-(flash|v4)": Family(1_000_000, ("high", "max")),
}


def family_of(provider: Provider, model: str) -> Family:
    if provider.name == "local":
        return Family(efforts=())
    name = model.rpartition("/")[2].lower()
    family = next((family for pattern, family in _FAMILIES.items() if re.match(pattern, name)), Family())
    if provider.name == "ollama":  # Its window is a setting of the server, whatever the model could take.
        return Family(efforts=family.efforts)
    if provider.name == "openai":  # OpenAI's Chat Completions refuses tools with an effort on these.
        if re.match(r"gpt-5\.[45]", name):
            return Family(family.window, ())
        if re.match(r"gpt-(5\.[6-9]|[6-9])", name):
            return Family(family.window, (), default_effort="none")
    return family
