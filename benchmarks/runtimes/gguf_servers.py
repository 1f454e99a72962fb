"""Do llama.cpp and Ollama read a folder as transformers does, tokenizer included?

    python -m benchmarks.runtimes.gguf_servers TEXT FOLDER... --converter convert_hf_to_gguf.py [--characters 1500]

Each folder goes to llama-server and to Ollama as a GGUF file in F16, and through Ollama's own importer. They are sent
passages as text. Printed are the passages that come to as many tokens as in transformers, and the largest gap in the
log-probability of the likeliest next tokens. `llama-server` and `ollama` must be on PATH; this starts its own of each.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PASSAGES, LIKELIEST, CONTEXT = 4, 3, 2048
PATIENCE = 40  # seconds


class Failed(Exception):
    pass


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", **options)
    if done.returncode:
        raise Failed(done.stderr.strip().splitlines()[-1][-160:])
    return done.stdout + done.stderr


def post(port, path, **body):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), PATIENCE) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        raise Failed(error.read().decode()[:160]) from None
    except TimeoutError:
        raise Failed("no answer") from None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(command, health, env=None):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=env) as it:
        try:
            while it.poll() is None:
                with suppress(OSError), urllib.request.urlopen(health):
                    break
                time.sleep(0.2)
            else:
                raise Failed("the server can't load it")
            yield
        finally:
            it.terminate()
            with suppress(subprocess.TimeoutExpired):
                it.wait(5)
            it.kill()


def ask_llama_cpp(file, passages, scratch):
    port = free_port()
    command = ["llama-server", "--model", file, "--port", port, "--ctx-size", CONTEXT, "--threads", 1]
    with serving(command, f"http://127.0.0.1:{port}/health"):
        for passage in passages:
            reply = post(port, "/completion", prompt=passage, n_predict=1, n_probs=LIKELIEST, temperature=0)
            yield reply["tokens_evaluated"], reply.get("completion_probabilities", [{}])[0].get("top_logprobs")


def ask_ollama(origin, passages, scratch):
    port, recipe = free_port(), scratch / "Modelfile"
    env = os.environ | {"HOME": str(scratch), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    recipe.write_text(f"FROM {origin}\n")
    asked = {"model": "test", "raw": True, "stream": False, "logprobs": True, "top_logprobs": LIKELIEST}
    options = {"num_predict": 1, "temperature": 0, "num_ctx": CONTEXT, "num_thread": 1}
    with serving(["ollama", "serve"], f"http://127.0.0.1:{port}/", env):
        run("ollama", "create", "test", "--file", recipe, env=env)
        for passage in passages:
            reply = post(port, "/api/generate", prompt=passage, options=options, **asked)
            yield reply["prompt_eval_count"], reply.get("logprobs", [{}])[0].get("top_logprobs")


@torch.no_grad()
def ask_transformers(folder, passages):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for ids in AutoTokenizer.from_pretrained(folder)(passages).input_ids:
        yield len(ids), model(torch.tensor([ids]), logits_to_keep=1).logits[0, 0].log_softmax(-1).topk(LIKELIEST).values


def judge(answers, expected):
    try:
        pairs = list(zip(answers, expected, strict=True))
    except Failed as failure:
        return f"fails: {failure}"
    same = sum(count == wanted for (count, _), (wanted, _) in pairs)
    gaps = (abs(a["logprob"] - b) for (_, top), (_, wanted) in pairs if top for a, b in zip(top, wanted, strict=True))
    return f"{same} of {len(pairs)} token counts, gap {max(gaps):.3f}"


def compare(folder, passages, converter, scratch):
    expected, file = list(ask_transformers(folder, passages)), scratch / "model.gguf"
    print(f"{folder.name}, Ollama's importer: {judge(ask_ollama(folder, passages, scratch), expected)}", flush=True)
    try:
        run(sys.executable, converter, folder, "--outtype", "f16", "--outfile", file)
    except Failed as failure:
        print(f"{folder.name}: the converter fails: {failure}")
        return
    for name, ask in (("llama.cpp", ask_llama_cpp), ("Ollama", ask_ollama)):
        print(f"{folder.name}, as GGUF in {name}: {judge(ask(file, passages, scratch), expected)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--converter", required=True)
    parser.add_argument("--characters", type=int, default=1500)
    options = parser.parse_args()

    text = options.text.read_text("utf-8")
    passages = [text[i * len(text) // PASSAGES :][: options.characters] for i in range(PASSAGES)]
    for folder in options.folders:
        with tempfile.TemporaryDirectory() as scratch:
            compare(folder.resolve(), passages, options.converter, Path(scratch))


if __name__ == "__main__":
    main()
