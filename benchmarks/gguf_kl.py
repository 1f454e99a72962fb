"""Turn a source and its conversion into GGUF files, and compare them with llama.cpp's own KL tool.

    python benchmarks/gguf_kl.py TEXT SOURCE CONVERTED --converter convert_hf_to_gguf.py [--types F16 Q8_0]
                                 [--windows 4] [--length 512]

SOURCE and CONVERTED are folders. `llama-perplexity` and `llama-quantize` must be on PATH, as from conda-forge's
llama.cpp. That package lacks the converter, which is in llama.cpp's sources and needs `pip install sentencepiece`.
Every KL is against the source in F16, over the second half of each window. CONVERTED may be a reverted model.
"""

import argparse
import re
import subprocess
import sys
import tempfile


class Failed(Exception):
    pass


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", **options)
    if done.returncode:
        raise Failed(done.stderr.strip().splitlines()[-1][-160:])
    return done.stdout + done.stderr


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("text", "source", "converted"):
        parser.add_argument(name)
    parser.add_argument("--converter", required=True)
    parser.add_argument("--types", nargs="+", default=["F16", "Q8_0", "Q4_K_M"])
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        perplexity = ["llama-perplexity", "--file", options.text, "--kl-divergence-base", f"{scratch}/logits"]
        perplexity += ["--ctx-size", options.length, "--chunks", options.windows]
        for role in ("source", "converted"):
            full, rounded = f"{scratch}/{role}.gguf", f"{scratch}/rounded.gguf"
            run(sys.executable, options.converter, getattr(options, role), "--outtype", "f16", "--outfile", full)
            if role == "source":
                run(*perplexity, "--model", full)
            for kind in (kind for kind in options.types if (role, kind) != ("source", "F16")):
                run("llama-quantize", full, rounded, kind)
                output = run(*perplexity, "--model", rounded, "--kl-divergence")
                kl = float(re.search(r"Mean\s+KLD:\s+(\S+)", output)[1])
                print(f"{role}, {kind}: KL {kl:.4f}", flush=True)


if __name__ == "__main__":
    main()
