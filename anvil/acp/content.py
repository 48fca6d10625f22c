"""Between ACP's content blocks and the content of a prompt."""

from __future__ import annotations

import binascii

import anvil
from anvil.acp.requests import Block, Embedded, ImageBlock, LinkBlock, ResourceBlock, TextBlock

Content = str | anvil.Image | anvil.Resource


def from_block(block: Block) -> Content:
    match block:
        case TextBlock():
            return block.text
        case ImageBlock():
            return anvil.Image(block.mime_type, block.data)
        case LinkBlock():
            return anvil.Resource(block.uri, name=block.name)
        case ResourceBlock():
            return _from_embedded(block.resource)


def to_block(content: Content) -> Block:
    match content:
        case str():
            return TextBlock(text=content)
        case anvil.Image():
            return ImageBlock(data=content.data, mime_type=content.media_type)
        case anvil.Resource(content=None):
            return LinkBlock(uri=content.uri, name=content.name or content.uri)
        case anvil.Resource():
            return ResourceBlock(resource=Embedded(uri=content.uri, text=content.content))


def _from_embedded(resource: Embedded) -> Content:
    if resource.blob is None:
        return anvil.Resource(resource.uri, resource.text)
    if resource.mime_type and resource.mime_type.startswith("image/"):
        return anvil.Image(resource.mime_type, resource.blob)
    try:
        return anvil.Resource(resource.uri, binascii.a2b_base64(resource.blob).decode())
    except ValueError:
        return anvil.Resource(
            resource.uri, name=f"{resource.mime_type or 'binary'} attachment, not readable here"
        )
