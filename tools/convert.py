"""Turn the SmolLM2 checkpoint into GGUF, whole or cut to its first layers, without torch."""

import json
import struct

import gguf
import numpy as np

LAYER_TENSORS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def read_bf16(path):
    raw = path.read_bytes()
    (size,) = struct.unpack_from("<Q", raw)
    index = json.loads(raw[8 : 8 + size])

    def tensor(name):
        start, end = index[name]["data_offsets"]
        halves = np.frombuffer(raw, np.uint16, (end - start) // 2, 8 + size + start)
        return (halves.astype(np.uint32) << 16).view(np.float32).reshape(index[name]["shape"])

    return tensor


def interleave_rotary_halves(matrix, heads):
    return matrix.reshape(heads, 2, -1, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


def add_tokenizer(writer, source, config):
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    control = {token["id"] for token in tokenizer["added_tokens"]}
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in control else gguf.TokenType.NORMAL for i in range(len(vocabulary))]
    )
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((source / "tokenizer_config.json").read_text())["chat_template"])


def convert(source, target, layers):
    config = json.loads((source / "config.json").read_text())
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["attn_q"])
    writer.add_head_count_kv(heads["attn_k"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, source, config)

    def add(name, values):
        if values.ndim == 1:
            writer.add_tensor(f"{name}.weight", values)
        else:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)

    tensor = read_bf16(source / "model.safetensors")
    add("token_embd", tensor("model.embed_tokens.weight"))
    add("output_norm", tensor("model.norm.weight"))
    for layer in range(layers):
        for theirs, ours in LAYER_TENSORS.items():
            values = tensor(f"model.layers.{layer}.{theirs}.weight")
            add(
                f"blk.{layer}.{ours}",
                interleave_rotary_halves(values, heads[ours]) if ours in heads else values,
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(target)
