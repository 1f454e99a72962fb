"""Score models with lm-evaluation-harness, on tasks made from local files. Needs `pip install lm-eval`.

    python -m benchmarks.fidelity.harness PASSAGES.jsonl TEXT SOURCE CONVERTED...

One task is the last word of each passage, as in LAMBADA. The other is perplexity on the start of TEXT.
"""

import json
import sys
import tempfile
from pathlib import Path

import lm_eval

DOCUMENTS, CHARACTERS = 8, 2000


def task(name, path, output_type, prompt, target, metrics):
    return {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}},
        "test_split": "test",
        "output_type": output_type,
        "doc_to_text": prompt,
        "doc_to_target": target,
        "metric_list": [{"metric": metric} for metric in metrics],
    }


def main(passages, text_path, *models):
    text = Path(text_path).read_text("utf-8")
    rows = [{"text": text[i * CHARACTERS : (i + 1) * CHARACTERS]} for i in range(DOCUMENTS)]
    with tempfile.TemporaryDirectory() as scratch:
        documents = Path(scratch, "documents.jsonl")
        documents.write_text("\n".join(map(json.dumps, rows)))
        context, word = "{{text.rpartition(' ')[0]}}", "{{' ' + text.rpartition(' ')[2]}}"
        for model in models:
            tasks = [
                task("last_word", passages, "loglikelihood", context, word, ["perplexity", "acc"]),
                task("text", documents, "loglikelihood_rolling", "", "text", ["word_perplexity"]),
            ]
            arguments = {"pretrained": model, "dtype": "float32"}
            scores = lm_eval.simple_evaluate("hf", arguments, tasks, device="cpu", bootstrap_iters=0)["results"]
            print(
                f"{model}: last word {scores['last_word']['acc,none']:.1%} right, "
                f"perplexity {scores['last_word']['perplexity,none']:.2f}; "
                f"word perplexity of the text {scores['text']['word_perplexity,none']:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 4 else sys.exit(__doc__)
