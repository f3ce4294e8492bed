"""Downloads a small chat model and saves it in llama.cpp's format: `python llama_model.py FOLDER`.

FOLDER gets model.gguf or, if the hub won't give the model to this machine, unavailable.txt with the reason.
"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import huggingface_hub
import numpy
import safetensors
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FILES = ["config.json", "tokenizer.json", "model.safetensors"]
EIGHT_BITS = gguf.GGMLQuantizationType.Q8_0


def describe_network(writer, config):
    for add, key in [
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ]:
        add(config[key])


def describe_tokenizer(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(by_id)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")  # llama.cpp's name for byte-level BPE
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in range(len(by_id))])
    writer.add_token_types(kinds)
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def widen(tensor):
    """NumPy has no bfloat16, which is the upper half of a float32."""
    if tensor["dtype"] != "BF16":
        raise ValueError(f"expected bfloat16 weights, not {tensor['dtype']}")
    halves = numpy.zeros([*tensor["shape"], 2], "<u2")
    halves[..., 1].flat = numpy.frombuffer(tensor["data"], "<u2")
    return halves.view("<f4").squeeze(-1)


def pair_rotary_rows(matrix, head_size):
    """The checkpoint rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    head, row = divmod(numpy.arange(len(matrix)), head_size)
    return matrix[head * head_size + row // 2 + row % 2 * (head_size // 2)]


def add_weights(writer, folder, config):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for original, tensor in sorted(safetensors.deserialize((folder / "model.safetensors").read_bytes())):
        name, values = names[original.removesuffix(".weight")], widen(tensor)
        if name.endswith(("attn_q", "attn_k")):
            values = pair_rotary_rows(values, config["hidden_size"] // config["num_attention_heads"])
        kind = EIGHT_BITS if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)


def convert(folder, target):
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    describe_network(writer, config)
    describe_tokenizer(writer, folder)
    add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(home):
    excuse = home / "unavailable.txt"
    excuse.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as name:
        scratch = Path(name)
        try:
            for file in FILES:
                huggingface_hub.hf_hub_download(MODEL, file, local_dir=scratch)
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:  # refused; out of reach
            excuse.write_text(f"{MODEL} can't be downloaded here: {str(error).splitlines()[0]}")
            print(f"{excuse.read_text()}\nThe llama.cpp tests will skip.")
            return
        convert(scratch, scratch / "model.gguf")
        (scratch / "model.gguf").replace(home / "model.gguf")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
