"""What a client sends: the parameters of its requests, and the content of its prompts."""

from __future__ import annotations

import binascii
import os
from typing import Annotated, Any, Literal

import msgspec

import anvil


class Params(msgspec.Struct, rename="camel"):
    pass


class ClientCapabilities(Params):
    """What the client can do. Mostly an object, even an empty one, means yes. A malformed one means no."""

    subagents: Any = None
    session: Any = None
    elicitation: Any = None
    auth: Any = None
    meta: Any = msgspec.field(default=None, name="_meta")

    def shows(self, update: Literal["notices", "compaction"]) -> bool:
        return isinstance(_member(self.session, update), dict)

    @property
    def elicitation_modes(self) -> list[str]:
        return [mode for mode in ("form", "url") if isinstance(_member(self.elicitation, mode), dict)]

    @property
    def runs_logins(self) -> bool:
        return _member(self.auth, "terminal") is True or self.runs_logins_the_old_way

    @property
    def runs_logins_the_old_way(self) -> bool:
        return _member(self.meta, "terminal-auth") is True


class Initialize(Params):
    protocol_version: int
    client_capabilities: ClientCapabilities | None = None


class Authenticate(Params):
    method_id: str


class CancelRequest(Params):
    request_id: int | float | str


class Pair(Params):
    name: str
    value: str


class McpServer(Params):
    """An MCP server. One struct serves all transports, since the stdio form has no ``type`` to tell it by."""

    name: str
    type: str | None = None
    command: str | None = None
    args: list[str] | None = None
    env: list[Pair] | None = None
    url: str | None = None
    headers: list[Pair] | None = None

    def setting(self) -> dict[str, Any]:
        return {
            "command": self.command,
            "args": self.args,
            "env": {pair.name: pair.value for pair in self.env or ()},
            "url": self.url,
            "headers": {pair.name: pair.value for pair in self.headers or ()},
            "transport": self.type if self.type in ("http", "sse") else None,
        }


class TextBlock(Params, tag="text"):
    text: str


class SystemPrompt(Params):
    mode: Literal["append"]
    content: Annotated[list[TextBlock], msgspec.Meta(min_length=1)]


class NewSession(Params):
    cwd: str
    mcp_servers: list[McpServer] | None = None
    additional_directories: list[str] | None = None
    system_prompt: SystemPrompt | None = None

    def __post_init__(self) -> None:
        for path in (self.cwd, *(self.additional_directories or ())):
            _require_absolute(path)

    def instructions(self) -> str | None:
        return "\n\n".join(block.text for block in self.system_prompt.content) if self.system_prompt else None

    def servers(self) -> dict[str, dict[str, Any]]:
        servers: dict[str, dict[str, Any]] = {}
        for number, server in enumerate(self.mcp_servers or (), 1):
            servers[f"{server.name}-{number}" if server.name in servers else server.name] = server.setting()
        return servers


class LoadSession(NewSession, kw_only=True):
    session_id: str


class ForkSession(LoadSession, kw_only=True):
    cursor_id: None = None  # Anvil announces no cursor.


class ListSessions(Params):
    cwd: str | None = None
    cursor: str | None = None

    def __post_init__(self) -> None:
        if self.cwd is not None:
            _require_absolute(self.cwd)


class OfSession(Params):
    session_id: str


class SetMode(OfSession):
    mode_id: anvil.PermissionMode


class SetConfigOption(OfSession):
    config_id: str
    value: str


class SetTitle(OfSession):
    title: str


class ImageBlock(Params, tag="image"):
    data: str
    mime_type: str


class LinkBlock(Params, tag="resource_link"):
    uri: str
    name: str = ""


class Embedded(Params, omit_defaults=True):
    uri: str
    text: str | None = None
    blob: str | None = None
    mime_type: str | None = None


class ResourceBlock(Params, tag="resource"):
    resource: Embedded


Block = TextBlock | ImageBlock | LinkBlock | ResourceBlock


class StructuredOutput(Params):
    schema: dict[str, Any]
    schema_name: str = "response"


class AnvilMeta(Params):
    structured_output: StructuredOutput | None = None


class Meta(Params):
    anvil: AnvilMeta | None = None


class Prompt(OfSession):
    prompt: list[Block]
    meta: Meta | None = msgspec.field(default=None, name="_meta")

    @property
    def structured_output(self) -> StructuredOutput | None:
        return self.meta.anvil.structured_output if self.meta and self.meta.anvil else None


def _member(capability: object, name: str) -> object:
    return capability.get(name) if isinstance(capability, dict) else None


def _require_absolute(path: str) -> None:
    if not os.path.isabs(path):
        raise ValueError(f"{path!r:.200} must be an absolute path")


def from_block(block: Block) -> str | anvil.Image | anvil.Resource:
    match block:
        case TextBlock():
            return block.text
        case ImageBlock():
            return anvil.Image(block.mime_type, block.data)
        case LinkBlock():
            return anvil.Resource(block.uri, name=block.name)
    resource = block.resource
    if resource.blob is None:
        return anvil.Resource(resource.uri, resource.text)
    if resource.mime_type and resource.mime_type.startswith("image/"):
        return anvil.Image(resource.mime_type, resource.blob)
    try:
        return anvil.Resource(resource.uri, binascii.a2b_base64(resource.blob).decode())
    except ValueError:
        name = f"{resource.mime_type or 'binary'} attachment, not readable here"
        return anvil.Resource(resource.uri, name=name)


def to_block(content: str | anvil.Image | anvil.Resource) -> Block:
    match content:
        case str():
            return TextBlock(content)
        case anvil.Image():
            return ImageBlock(data=content.data, mime_type=content.media_type)
        case anvil.Resource(content=None):
            return LinkBlock(uri=content.uri, name=content.name or content.uri)
        case anvil.Resource():
            return ResourceBlock(resource=Embedded(uri=content.uri, text=content.content))
