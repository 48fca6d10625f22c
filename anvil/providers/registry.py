"""Names, chooses and opens models. A new session uses it, so what needs the network is imported late."""

from __future__ import annotations

import contextlib
import functools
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
from anvil.providers.back_off import SessionMemory
from anvil.providers.local import names as local_names
from anvil.providers.presets import Provider, find_providers, key_variables, with_saved_keys
from anvil.providers.prices import Price, own_prices
from anvil.providers.profiles import ModelProfile, checked_effort, profile_of, with_hour_cache

if TYPE_CHECKING:
    from anvil.event_loop import EventLoopThread
    from anvil.providers.back_off import RequestMeter
    from anvil.providers.listing import Served, ServedModel
    from anvil.providers.local.servers import LocalServers
    from anvil.providers.network import Network
    from anvil.providers.served_models import ServedModels

logger = logging.getLogger("anvil")


class ModelInfo(Value, frozen=True):
    """A model that can be chosen. ``id`` is ``provider::name``."""

    id: str
    context_window: int | None = None


class ModelListing(Value, frozen=True):
    """``problems`` has one line for each provider that could not be asked."""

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
        self._key_variables = key_variables(self._providers.values())
        keys = [environ.get(name, "").strip() for name in self._key_variables]
        keys += [
            key for provider in self._providers.values() for key in (provider.key, *provider.headers.secrets)
        ]
        self._keys = set(keys)  # No command gets these. Commands do get the user's other secrets.
        others = (each for each in secrets_in(environ) if not (each[:1] == "/" and os.path.exists(each)))
        self.redact = Redactor([*keys, *others])
        self.meter: RequestMeter | None = None
        self._prices = own_prices(settings.prices, self._providers)
        self._window = settings.context_window
        self._lock = threading.Lock()
        self._network: Network | None = None
        self._local: LocalServers | None = None
        self._chosen: str | None = None
        self._catalog: ServedModels | None = None
        self._listed: tuple[str, ...] = ()
        self._profiles: dict[tuple[str, str, str | None], ModelProfile] = {}  # Those with a workaround.

    @property
    def _providers(self) -> dict[str, Provider]:
        """A key that ``anvil login`` saves or removes counts at once."""
        keys = self.saved_keys()
        return with_saved_keys(self._found, keys) if keys else self._found

    def learn_keys(self, keys: Iterable[str]) -> None:
        """Redact these from now on, and keep them from the environment that commands get."""
        self._keys |= (keys := set(keys))
        self.redact.learn(keys)

    def environ_without_keys(self) -> dict[str, str]:
        """For commands and MCP servers. A key may also have been copied into a variable of another name."""
        return {
            name: value
            for name, value in self._environ.items()
            if name not in self._key_variables and not self._holds_a_key(value)
        }

    def _holds_a_key(self, value: str) -> bool:
        """A short key counts only as a whole value, since it may occur in ``PATH`` by chance."""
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
        if local_names.installed():
            names.append("local")
        choices = []
        for name in (*names, *self._listed):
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
        from anvil.providers.client import ClientServices, LocalModel, ModelClient

        provider, name = self._reach(model)
        network, key = self._open_network(), (provider.name, name, checked_effort(effort))
        network.prepare(provider)
        by_name, catalog = profile_of(provider, name, effort), self._open_catalog()
        if self._settings.cache_ttl == "1h":
            by_name = with_hour_cache(by_name)
        is_known = (
            provider.name == "local"
            or provider.is_cloud
            or self._window
            or (by_name.context_window and not provider.has_own_url)
        )
        served = window = None
        if provider.name == "ollama" or (provider.api == "anthropic" and not is_known):
            served = catalog.describe(provider, name)  # Their requests must state the model's limits.
        elif not is_known:
            window = catalog.window(provider, name)
        profile = self._profiles.get(key) or self._corrected(by_name, served, self._prices.get(key[:2]))
        target = Target(provider, name, profile, effort)
        remember = functools.partial(self._profiles.__setitem__, key)
        services = ClientServices(self._settings, network, session or SessionMemory(), remember, self.meter)
        if provider.name == "local":
            return LocalModel(target, services, self._local_servers())
        return ModelClient(target, services, window)

    def listing(self) -> ModelListing:
        """Ask every configured provider, and Ollama, what it serves."""
        asked = [p for p in self._providers.values() if p.configured or p.name == "ollama"]
        models, problems = [], []
        for provider, answer in zip(asked, self._list(asked, CancelToken()), strict=True):
            if isinstance(answer, dict):
                for name, served in answer.items():
                    profile = served.applied_to(profile_of(provider, name), self._window, self._environ)
                    models.append(ModelInfo(f"{provider.name}::{name}", profile.context_window))
            elif provider.configured:
                problems.append(answer)
        for cloud in (p for p in self._providers.values() if p.is_cloud):  # They have no list to ask for.
            for name in filter(None, (cloud.default_model if cloud.has_key else None, *dict(cloud.models))):
                window = self._window or profile_of(cloud, name).context_window
                models.append(ModelInfo(f"{cloud.name}::{name}", window))
        if local_names.installed():
            models.append(ModelInfo(self.qualify("local"), self._window))
        return ModelListing(tuple(models), tuple(problems))

    def close(self) -> None:
        """End every connection and embedded server, while the event loop still runs."""
        with self._lock:
            parts, self._network, self._local = (self._network, self._local), None, None
        for part in parts:
            if part is not None:
                part.close()

    def _reach(self, model: str) -> tuple[Provider, str]:
        """Resolve a name to an endpoint. Raises ``ConfigError`` if no request to it could be made."""
        provider, name = self._resolve(model)
        if provider.is_cloud:
            from anvil.providers.clouds import endpoint_for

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

    def _corrected(
        self, by_name: ModelProfile, served: ServedModel | None, price: Price | None
    ) -> ModelProfile:
        """What is known by its name, corrected by its server and then by the config."""
        from anvil.providers.listing import ServedModel

        profile = (served or ServedModel()).applied_to(by_name, self._window, self._environ)
        return replace(profile, price=price, reports_cost=False) if price else profile

    def _ollama_model(self, token: CancelToken) -> str:
        (answer,) = self._list([self._providers["ollama"]], token)
        served = answer if isinstance(answer, dict) else {}
        if name := next((name for name, model in served.items() if not model.is_remote), None):
            return f"ollama::{name}"
        raise ConfigError(
            "No model is set. Run `anvil login`, set a key such as OPENAI_API_KEY or ANTHROPIC_API_KEY, "
            "start Ollama and pull a model that can call tools, or pass --model provider::name. "
            "With the `local` extra, --model local needs no key."
        )

    def _list(self, providers: list[Provider], token: CancelToken) -> list[Served | str]:
        answers = self._open_catalog().list(providers, token)
        names = [
            f"{provider.name}::{name}"
            for provider, answer in zip(providers, answers, strict=True)
            if isinstance(answer, dict)
            for name in answer
        ]
        with self._lock:
            self._listed = tuple(dict.fromkeys([*self._listed, *names]))
        return answers

    def _open_catalog(self) -> ServedModels:
        from anvil.providers.served_models import ServedModels

        network = self._open_network()
        with self._lock:
            self._catalog = self._catalog or ServedModels(network)
            return self._catalog

    def _open_network(self) -> Network:
        from anvil.providers.network import Network

        event_loop = self._event_loop()
        with self._lock:
            self._network = self._network or Network(
                self._environ, event_loop, self.redact, self._dirs.config
            )
            return self._network

    def _local_servers(self) -> LocalServers:
        from anvil.providers.local.servers import LocalServers

        event_loop, window = self._event_loop(), self._window
        with self._lock:
            self._local = self._local or LocalServers(self._dirs, self._environ, event_loop, window)
            return self._local
