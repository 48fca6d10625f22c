"""What a request costs: the makers' list prices, and the user's own."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Mapping

from anvil.config.settings import PriceSettings
from anvil.core.errors import ConfigError
from anvil.core.values import Value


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
    """GPT-5.6 and later, which charge for writing to the cache."""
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
    return next(
        (price for each, price in _PRICES.items() if maker in each and re.fullmatch(each, name)), None
    )


def own_prices(
    written: Mapping[str, PriceSettings], providers: Collection[str]
) -> dict[tuple[str, str], Price]:
    """The config's ``prices``, by provider and model. One for ``openai`` serves ``responses``, and back."""
    prices: dict[tuple[str, str], Price] = {}
    for key, rates in written.items():
        head, _, model = (part.strip() for part in key.partition("::"))
        provider = head if head in providers else head.lower()
        if not model or provider not in providers:
            raise ConfigError(
                f"prices: {key!r} must be provider::name. The providers are {', '.join(providers)}."
            )
        prices[provider, model] = Price(rates.input, rates.output, rates.cached_input, rates.cache_write)
        if twin := {"openai": "responses", "responses": "openai"}.get(provider):
            prices.setdefault((twin, model), prices[provider, model])
    return prices
