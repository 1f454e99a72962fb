"""Peak memory against --seq-len, and against the plan's estimate, for a small model with a sliding window.

python -m benchmarks.cost.length
"""

import tempfile
from pathlib import Path

from transformers import MistralConfig, MistralForCausalLM

from benchmarks.common import byte_tokenizer
from benchmarks.cost.memory import measure

SIZES = {"vocab_size": 384, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 1024}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        MistralForCausalLM(MistralConfig(**SIZES)).save_pretrained(source)
        byte_tokenizer().save_pretrained(source)
        for length in map(str, (512, 8192, 16_384, 32_768)):
            measure(source, Path(scratch, f"--seq-len {length}"), "--seq-len", length, "--tokens", "32768")
