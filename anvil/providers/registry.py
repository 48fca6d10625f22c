"""Names, chooses and opens models. A new session uses it, so what needs the network is imported late."""

from __future__ import annotations

import abc
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from anvil.config.app_dirs import AppDirs
from anvil.config.settings import Settings
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ConfigError
from anvil.core.model import Model
from anvil.core.redaction import Redactor, secrets_in
from anvil.core.values import Value
from anvil.providers.back_off import RequestMeter, SessionMemory
from anvil.providers.local import installed
from anvil.providers.presets import Provider, endpoint_for, find_providers, key_variables
from anvil.providers.profiles import checked_effort, own_prices, profile_of, with_hour_cache

if TYPE_CHECKING:
    from anvil.event_loop import EventLoopThread
    from anvil.providers.listing import ServedModels

logger = logging.getLogger("anvil")


class ModelInfo(Value, frozen=True):
    """A model that can be chosen. ``id`` is ``provider::name``."""

    id: str
    context_window: int | None = None


class ModelListing(Value, frozen=True):
    """The models that can be chosen. ``problems`` has one line for each provider that could not be asked."""

    models: tuple[ModelInfo, ...]
    problems: tuple[str, ...]


class Providers:
    """The providers of one runtime. For any thread; only ``choose``, ``open`` and ``listing`` are slow."""

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        dirs: AppDirs,
        event_loop: Callable[[], EventLoopThread],
    ) -> None:
        self._settings, self._environ, self._dirs, self._event_loop = settings, environ, dirs, event_loop
        self._found = find_providers(settings.providers, environ)
        self.saved_keys: Callable[[], Mapping[str, str]] = dict
        self._key_variables = key_variables(self._found.values())
        keys = [environ.get(name, "").strip() for name in self._key_variables]
        keys += [key for each in self._found.values() for key in (each.key, *each.headers.secrets)]
        self._keys = set(keys)  # No command gets these. Commands do get the user's other secrets.
        others = (each for each in secrets_in(environ) if not (each[:1] == "/" and os.path.exists(each)))
        self.redact = Redactor([*keys, *others])
        self.meter: RequestMeter | None = None
        self.aliases = {alias.casefold(): target for alias, target in settings.model_aliases.items()}
        self._prices = own_prices(settings.prices, self._found)
        self._lock = threading.Lock()
        self._chosen: str | None = None
        self._served: ServedModels | None = None

    @property
    def _providers(self) -> dict[str, Provider]:
        """Every provider by name. A key that ``anvil login`` saves or removes counts at once."""
        if keys := self.saved_keys():
            return {name: each.with_saved_key(keys) for name, each in self._found.items()}
        return self._found

    def learn_keys(self, keys: Iterable[str]) -> None:
        """Redact these from now on, and keep them from the environment that commands get."""
        keys = set(keys)
        self._keys |= keys
        self.redact.learn(keys)

    def environ_without_keys(self) -> dict[str, str]:
        """The environment of commands and MCP servers. It also lacks a key's copies under other names."""
        return {
            name: value
            for name, value in self._environ.items()
            if name not in self._key_variables and not self._holds_a_key(value)
        }

    def _holds_a_key(self, value: str) -> bool:
        """Whether a value holds a key. A short one must be all of it, as ``PATH`` may hold that by chance."""
        keys = (key for key in self._keys.copy() if len(key) >= (8 if key.isalnum() else 4))
        return any(key == value.strip() or (len(key) >= 16 and key in value) for key in keys)

    def qualify(self, name: str) -> str:
        """Turn a provider's name, a bare name or a full one into ``provider::name``."""
        provider, model = self._resolve(name)
        return f"{provider.name}::{model}"

    def default(self) -> str | None:
        """The model that the user set, else the default of the first provider that has a key."""
        if self._settings.model:
            return self.qualify(self._settings.model)
        usable = (p for p in self._providers.values() if p.has_key and not p.needs_naming)
        first = next((p for p in usable if p.default_model), None)
        if first and first.name == "openai" and not first.has_own_url:
            return self.qualify("responses")
        return self.qualify(first.name) if first else None

    def choices(self) -> list[str]:
        """The models to offer in a picker."""
        names = [p.name for p in self._providers.values() if (p.configured or p.has_key) and p.default_model]
        names += (f"{p.name}::{name}" for p in self._providers.values() for name, _ in p.models)
        names += self._settings.model_aliases.values()
        if installed():
            names.append("local")
        if served := self._served:
            names += served.listed
        choices = []
        for name in names:
            with contextlib.suppress(ConfigError):  # A wrong alias is reported when a lane uses it.
                choices.append(self.qualify(name))
        return list(dict.fromkeys(choices))

    def efforts(self, model: str) -> tuple[str, ...]:
        """The values of ``reasoning_effort`` that the model is known to take."""
        return profile_of(*self._resolve(model)).efforts or ()

    def choose(self, token: CancelToken) -> str:
        """The default model, else one of a running Ollama."""
        model = self.default() or self._chosen or self._ollama_model(token)
        with self._lock:
            is_news, self._chosen = self._chosen != model, model
        if is_news and not self._settings.model:
            logger.warning("No model is set, so using %s. Choose another with --model.", model)
        return model

    def usable_default(self) -> str:
        """As ``choose``, but it also raises ``ConfigError`` if no request to the model could be made."""
        model = self.choose(CancelToken())
        self._reach(model)
        return model

    def open(self, model: str, effort: str | None, session: SessionMemory | None = None) -> Model:
        """A line to the model for one conversation. The first may ask the server about the model."""
        from anvil.providers.api import Target
        from anvil.providers.client import ModelClient

        provider, name = self._reach(model)
        profile, served = profile_of(provider, name, checked_effort(effort)), self._served_models()
        if self._settings.cache_ttl == "1h":
            profile = with_hour_cache(profile)
        profile, window = served.correct(profile, provider, name)
        if price := self._prices.get(f"{provider.name}::{name}"):
            profile = replace(profile, price=price, reports_cost=False)
        target = Target(provider, name, profile, effort)
        return ModelClient(target, served.network, session or SessionMemory(), self.meter, window)

    def listing(self) -> ModelListing:
        """Ask every configured provider, and Ollama, what it serves."""
        asked = [p for p in self._providers.values() if p.configured or p.name == "ollama"]
        served, problems = self._served_models().list(asked, CancelToken())
        models = [ModelInfo(name, model.context_window) for name, model in served.items()]
        own_window = self._settings.context_window
        for cloud in (p for p in self._providers.values() if p.is_cloud):  # They have no list to ask for.
            for name in filter(None, (cloud.default_model if cloud.has_key else None, *dict(cloud.models))):
                window = own_window or profile_of(cloud, name).context_window
                models.append(ModelInfo(f"{cloud.name}::{name}", window))
        if installed():
            models.append(ModelInfo(self.qualify("local"), own_window))
        return ModelListing(tuple(models), tuple(problems))

    def close(self) -> None:
        """End every connection and embedded server, while the event loop still runs."""
        with self._lock:
            served, self._served = self._served, None
        if served:
            served.network.close()

    def _reach(self, model: str) -> tuple[Provider, str]:
        """Resolve a name to an endpoint. Raises ``ConfigError`` if no request to it could be made."""
        provider, name = self._resolve(model)
        if provider.is_cloud:
            provider = endpoint_for(provider, name, profile_of(provider, name).traits.family, self._environ)
        provider.check()
        return provider, name

    def _resolve(self, name: str) -> tuple[Provider, str]:
        head, separator, model = (part.strip() for part in name.partition("::"))
        provider = self._providers.get(head) or self._providers.get(head.lower())
        if provider is None and separator:
            known = ", ".join(self._providers)
            raise ConfigError(f"Unknown provider {head!r} in the model {name!r}. The providers are {known}.")
        if provider is None:
            return self._only_provider(head), head
        if chosen := model or provider.default_model:
            return provider, chosen
        raise ConfigError(f"{provider.name} has no default model. Name one: --model {provider.name}::NAME.")

    def _only_provider(self, model: str) -> Provider:
        if not model:
            raise ConfigError("The model's name is empty. Write it as provider::name.")
        head, colon, rest = model.partition(":")
        if colon and head.lower() in self._providers:
            raise ConfigError(f"The model {model!r} needs two colons: {head}::{rest}.")
        # ``responses`` is a second way to reach ``openai``, so it does not make a name ambiguous.
        configured = [p for p in self._providers.values() if p.configured and p.name != "responses"]
        if len(configured) == 1:
            return configured[0]
        options = " or ".join(f"{provider.name}::{model}" for provider in configured) or f"PROVIDER::{model}"
        cause = "several providers are" if configured else "no provider is"
        raise ConfigError(f"The model {model!r} names no provider, and {cause} configured. Write {options}.")

    def _ollama_model(self, token: CancelToken) -> str:
        served, _ = self._served_models().list([self._providers["ollama"]], token)
        if name := next((name for name, model in served.items() if not model.is_remote), None):
            return name
        raise ConfigError(
            "No model is set. Run `anvil login`, set a key such as OPENAI_API_KEY or ANTHROPIC_API_KEY, "
            "start Ollama and pull a model that can call tools, or pass --model provider::name. "
            "With the `local` extra, --model local needs no key."
        )

    def _served_models(self) -> ServedModels:
        from anvil.providers.listing import ServedModels
        from anvil.providers.network import Network

        event_loop = self._event_loop()
        with self._lock:
            if self._served is None:
                network = Network(self._settings, self._environ, self._dirs, event_loop, self.redact)
                self._served = ServedModels(network)
            return self._served


class ModelSource(abc.ABC):
    """A model that no provider serves, such as a scripted one."""

    name: str

    @abc.abstractmethod
    def open(self, agent: str | None) -> Model:
        """A line for one conversation: the root's, or that of a lane of this agent."""


class ModelChoice(Value, frozen=True):
    """The model and effort that one prompt runs with."""

    model: str | ModelSource
    effort: str | None


class ModelSelection:
    """The model and effort of one session. A change takes effect at the next prompt."""

    def __init__(self, providers: Providers, model: str | ModelSource | None, effort: str | None) -> None:
        self.model, self.effort = model, effort
        self._providers = providers
        self._memory = SessionMemory()
        self._root: tuple[ModelChoice, Model] | None = None

    @property
    def name(self) -> str | None:
        return self.model.name if isinstance(self.model, ModelSource) else self.model

    @property
    def choices(self) -> list[str]:
        return list(dict.fromkeys([*filter(None, [self.name]), *self._providers.choices()]))

    @property
    def efforts(self) -> tuple[str, ...]:
        return self._providers.efforts(self.model) if isinstance(self.model, str) else ()

    def choose(self, token: CancelToken) -> ModelChoice:
        """Settle on a model for one prompt. With none set, this may look for a running Ollama."""
        if not isinstance(self.model, ModelSource):
            default = self._providers.choose(token) if self.model in (None, self._providers.default()) else ""
            self.model = self.model or default
        return ModelChoice(self.model, self.effort)

    def for_root(self, choice: ModelChoice) -> Model:
        if self._root is None or self._root[0] != choice:
            self._root = choice, self._open(choice, None)
        return self._root[1]

    def for_lane(self, choice: ModelChoice, agent: str | None, alias: str | None) -> Model:
        """Open a lane's model. A lane that attempts the whole prompt has no ``agent``."""
        target = self._providers.aliases.get((alias or "").casefold())
        if target and isinstance(choice.model, str):
            choice = ModelChoice(self._providers.qualify(target), None)
        return self._open(choice, agent)

    def _open(self, choice: ModelChoice, agent: str | None) -> Model:
        if isinstance(choice.model, ModelSource):
            return choice.model.open(agent)
        return self._providers.open(choice.model, choice.effort, self._memory)
