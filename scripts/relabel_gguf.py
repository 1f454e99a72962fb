"""Export a converted model to GGUF so that llama.cpp applies Llama 3's RoPE scaling, or Mistral's sliding window.

    python scripts/relabel_gguf.py CONVERTED llama.cpp/convert_hf_to_gguf.py OUT.gguf

llama.cpp's `qwen3` reads neither. Its `exaone-moe` reads both, and is the same arithmetic once no layer has experts
and all of them slide. llama.cpp crashes unless one layer doesn't, so a last one is added that does nothing.

In place of the converter, you can give the GGUF file that it has made of CONVERTED. Needs `pip install gguf`.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

OLD, NEW = "qwen3", "exaone-moe"
OUTPUTS = ("attn_output.weight", "ffn_down.weight")
STOP_KEY = "lm_config"  # in config.json, it stops the converter from making a file that llama.cpp would run wrongly


def rope_divisors(config):
    """What each pair's frequency is divided by, or None if it stays."""
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    kind = rope.get("rope_type", "default")
    if kind == "default":
        return None
    if kind != "llama3":
        raise SystemExit(f"This can't carry {kind} RoPE scaling over. Use the file as it is.")
    radians = rope["rope_theta"] ** -(np.arange(0, config["head_dim"], 2) / config["head_dim"])
    turns = rope["original_max_position_embeddings"] * radians / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def window(config):
    if not config.get("use_sliding_window"):
        return config["max_position_embeddings"]
    if "full_attention" in (config.get("layer_types") or ["full_attention"] * config.get("max_window_layers", 0)):
        raise SystemExit("Only some of its layers have a window, which this can't express. Keep the context within it.")
    return config["sliding_window"]


def relabel(folder, source, out):
    config, reader = json.loads(Path(folder, "config.json").read_bytes()), gguf.GGUFReader(source)
    fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    label, depth = fields.pop("general.architecture").contents(), config["num_hidden_layers"]
    if label != OLD or config["model_type"] != OLD or fields.pop(f"{OLD}.block_count").contents() != depth:
        raise SystemExit(f"{source} must be the {OLD} file that convert_hf_to_gguf.py makes of {folder}.")

    writer = gguf.GGUFWriter(out, NEW)
    for name, field in fields.items():
        name = NEW + name.removeprefix(OLD) if name.startswith(f"{OLD}.") else name
        writer.add_key_value(name, field.contents(), field.types[0], field.types[1] if field.types[1:] else None)
    writer.add_sliding_window(window(config))
    writer.add_block_count(depth + 1)
    writer.add_sliding_window_pattern(depth + 1)  # all but the last slide, and only those get RoPE
    writer.add_leading_dense_block_count(depth + 1)
    writer.add_expert_feed_forward_length(config["intermediate_size"])  # required, like the next, and never used
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)

    tensors = {tensor.name: tensor for tensor in reader.tensors}
    tensors.setdefault("output.weight", tensors["token_embd.weight"])  # it can't tie them
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
        if name.startswith("blk.0."):
            idle = np.zeros_like(tensor.data) if name.endswith(OUTPUTS) else tensor.data
            writer.add_tensor(name.replace(".0.", f".{depth}."), idle, raw_dtype=tensor.tensor_type)
    if (divisors := rope_divisors(config)) is not None:
        writer.add_tensor("rope_freqs.weight", divisors)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def export(folder, converter, out):
    """Run the converter on a view of the folder that lacks the stop, and relabel its file."""
    folder = Path(folder).resolve()
    config = json.loads((folder / "config.json").read_bytes())
    config.pop(STOP_KEY, None)
    with tempfile.TemporaryDirectory(dir=Path(out).parent) as scratch:
        view, plain = Path(scratch, "model", folder.name), Path(scratch, "plain.gguf")
        view.mkdir(parents=True)
        for path in folder.iterdir():
            if path.name != "config.json":
                (view / path.name).symlink_to(path)
        (view / "config.json").write_text(json.dumps(config))
        if subprocess.run([sys.executable, converter, view, "--outfile", plain]).returncode:
            raise SystemExit("llama.cpp's converter failed.")
        relabel(folder, plain, out)


def main(folder, converter_or_file, out):
    if Path(out).exists():
        raise SystemExit(f"{out} exists. Name a new file.")
    write = export if Path(converter_or_file).suffix == ".py" else relabel
    write(folder, converter_or_file, out)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
