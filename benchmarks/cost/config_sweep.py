"""Convert one layer of each published config, with random weights, and load the result. Reports time and peak memory.

    python -m benchmarks.cost.config_sweep CONFIG.json...

Each is a model's config.json, from its page on the Hub.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.cost.memory import measure

LOAD = """
import sys, transformers
model, info = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
missing = [key for key in info["missing_keys"] if not key.endswith("o_proj.bias")]
assert not missing and not info["unexpected_keys"], info
print("It loads as", type(model).__name__)
"""


def main(*configs):
    for config in map(Path, configs):
        with tempfile.TemporaryDirectory() as scratch:
            source, out = Path(scratch, "source"), Path(scratch, config.stem)
            # A child's peak memory starts from its parent's, so this process never holds a model.
            subprocess.run([sys.executable, "-m", "benchmarks.runtimes.proxy_models", config, source], check=True)
            measure(source, out, "--tokens", "512")
            subprocess.run([sys.executable, "-c", LOAD, out], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
