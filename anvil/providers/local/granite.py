"""Repacks the starter's published weights as GGUF, without changing a value.

Its config names a hybrid architecture, but every layer is plain attention: llama.cpp's ``granite``.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import SafetensorsLocal
from numpy.typing import NDArray

from anvil.providers.local import STARTER

Config = dict[str, Any]
Bits = NDArray[np.uint16]  # NumPy has no bfloat16.


def repack(source: Path, target: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "granite")
    _describe_network(writer, config)
    _describe_tokenizer(writer, config, json.loads((source / "tokenizer.json").read_bytes()))
    writer.add_chat_template((source / "chat_template.jinja").read_text("utf-8"))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE, config["num_hidden_layers"])
    for name, bits in _weights(source / "model.safetensors", config):
        label = f"{names[name.removesuffix('.weight')]}.weight"
        if bits.ndim == 1:  # Norms must be float32, of which a bfloat16 is the upper half.
            writer.add_tensor(label, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(label, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_network(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_name(STARTER)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    for key, add in {
        "num_hidden_layers": writer.add_block_count,
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "shared_intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rope_theta": writer.add_rope_freq_base,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
        "bos_token_id": writer.add_bos_token_id,
        "eos_token_id": writer.add_eos_token_id,
    }.items():
        add(config[key])


def _describe_tokenizer(writer: gguf.GGUFWriter, config: Config, tokenizer: Config) -> None:
    texts = [""] * config["vocab_size"]
    kinds = [gguf.TokenType.NORMAL] * config["vocab_size"]
    for text, index in tokenizer["model"]["vocab"].items():
        texts[index] = text
    for added in tokenizer["added_tokens"]:
        texts[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_add_bos_token(False)


def _weights(path: Path, config: Config) -> Iterator[tuple[str, Bits]]:
    """Each tensor, under Llama's name for it and in llama.cpp's layout."""
    for name, tensor in SafetensorsLocal(path).tensors.items():
        bits = np.asarray(tensor.mmap_bytes()).view(np.uint16).reshape(tensor.shape)
        layer, _, part = name.partition(".shared_mlp.")
        if part == "input_linear.weight":
            gate, up = np.split(bits, 2)
            yield f"{layer}.mlp.gate_proj.weight", gate
            yield f"{layer}.mlp.up_proj.weight", up
        elif part == "output_linear.weight":
            yield f"{layer}.mlp.down_proj.weight", bits
        elif name.endswith(("q_proj.weight", "k_proj.weight")):
            yield name, _interleaved(bits, config["hidden_size"] // config["num_attention_heads"])
        else:
            yield name, bits


def _interleaved(bits: Bits, head_size: int) -> Bits:
    """Reorder the rows: the source rotates a head's two halves, and llama.cpp rotates neighbouring rows."""
    halves = bits.reshape(-1, 2, head_size // 2, bits.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(bits.shape)
