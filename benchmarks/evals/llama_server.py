"""Serve a SmolLM2 model at Q8_0 for `--llama`. It needs `pip install xllamacpp==2026.10.11549 gguf==0.19.0`."""

import argparse
import json
import os
import signal
from pathlib import Path

import gguf
import numpy
import xllamacpp
from huggingface_hub import snapshot_download

SLOTS = 16
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def convert(folder: Path, target: Path) -> None:
    config, tokenizer = (json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer"))
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(draft := target.with_suffix(".draft"), "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary, controls = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in controls else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    stored = numpy.memmap(folder / "model.safetensors", mode="r")
    start = 8 + int.from_bytes(stored[:8], "little")
    index = json.loads(bytes(stored[8:start]))
    index.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, place in index.items():
        bfloats = stored[start:][slice(*place["data_offsets"])]
        values = gguf.dequantize(numpy.array(bfloats), gguf.GGMLQuantizationType.BF16).reshape(place["shape"])
        if count := heads.get(key.split(".")[-2]):  # llama.cpp rotates neighbouring pairs, the hub's models halves.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        name = names.get_name(key, try_suffixes=(".weight",))
        if values.ndim == 1:
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, gguf.quantize(values, Q8_0), raw_dtype=Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(target)


def serve(file: Path, port: int) -> None:
    settings = xllamacpp.CommonParams()
    settings.model.path, settings.port = str(file), port
    settings.n_parallel, settings.n_ctx, settings.n_threads_http = SLOTS, SLOTS * 1024, SLOTS * 3
    settings.cpuparams.n_threads = settings.cpuparams_batch.n_threads = os.cpu_count()
    # One cache for all slots, so that any of them share a batch. An idle slot keeps its prompt for the next row.
    settings.kv_unified, settings.cache_idle_slots, settings.cache_ram_mib = True, False, 0
    server = xllamacpp.Server(settings)
    print(f"Serving on {server.listening_address}", flush=True)
    signal.pause()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--port", type=int, default=8089)
    options = parser.parse_args()
    file = Path(__file__).parents[1] / "out" / f"{Path(options.model).name}-Q8_0.gguf"
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        wanted = ["config.json", "tokenizer.json", "model.safetensors"]
        convert(Path(snapshot_download(options.model, allow_patterns=wanted)), file)
    serve(file, options.port)
