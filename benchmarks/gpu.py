"""Run every verb on a GPU, check it against the CPU, and time a model of Llama 3 8B's shape.

    python benchmarks/gpu.py [--work DIR] [--small] [--device cuda]

It needs the product's requirements, and no network or data. It prints a table for docs/benchmarks.md. The full size
needs 50 GB of disk in DIR and 40 GB on the GPU. --small runs anywhere. It exits 1 if a check fails.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, Trainer, TrainingArguments

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # so that a clone runs with nothing installed but the requirements

import qkconvert  # noqa: E402
from benchmarks import common  # noqa: E402
from benchmarks.cost.phases import timed_phases  # noqa: E402
from qkconvert.devices import choose_device  # noqa: E402

LLAMA_3_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SMALL = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
LENGTH, SAVED_STEP, LAST_STEP = 128, 10, 20


class Table:
    def __init__(self):
        self.failures = []
        print("| measured | result |\n| --- | --- |")

    def add(self, label, result, is_right=True):
        print(f"| {label} | {result}{'' if is_right else ' (**wrong**)'} |", flush=True)
        if not is_right:
            self.failures.append(label)


def byte_tokenizer():
    """The one that the model in tests/support/trained was trained with."""
    vocabulary = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def text_rows():
    text = (ROOT / "qkconvert/data/samples/prose.txt").read_text("utf-8")
    return torch.tensor(byte_tokenizer()(text).input_ids).unfold(0, LENGTH, LENGTH)


@torch.no_grad()
def kl(source, other):
    """By transformers alone, in fp32 on the CPU."""
    loaded = [AutoModelForCausalLM.from_pretrained(m) if isinstance(m, Path) else m for m in (source, other)]
    return common.kl(*(model.cpu().float()(text_rows()[:16]).logits for model in loaded)).mean().item()


def check_verbs(table, source, work, device, fit):
    for name, where in (("on-cpu", "cpu"), ("on-device", device)):
        qkconvert.convert(source, work / name, device=where, **fit)
    on_cpu, on_device = kl(source, work / "on-cpu"), kl(source, work / "on-device")
    table.add("`convert`: KL here; on the CPU", f"{on_device:.4f}; {on_cpu:.4f}", on_device < 1.15 * on_cpu)

    here, cpu = (qkconvert.verify(source, work / "on-device", tokens=512, device=d).kl for d in (device, "cpu"))
    table.add("`verify`: KL here; on the CPU", f"{here:.5f}; {cpu:.5f}", abs(here / cpu - 1) < 0.02)

    here, cpu = (max(qkconvert.inspect(source, tokens=512, device=d).layers[-1].peak_logit) for d in (device, "cpu"))
    table.add("`inspect`: peak logit here; on the CPU", f"{here:.3f}; {cpu:.3f}", abs(here / cpu - 1) < 1e-3)

    qkconvert.revert(work / "on-device", work / "reverted", device=device, **fit)
    reverted = kl(source, work / "reverted")
    table.add("`revert`: KL to the source", f"{reverted:.4f}", reverted < on_device)

    qkconvert.convert(source, work / "rms", device=device, init="rms", **fit)
    qkconvert.heal(work / "rms", work / "healed", tokens=4096, device=device)
    before, after = kl(source, work / "rms"), kl(source, work / "healed")
    table.add("`heal` of `--init rms`: KL before; after", f"{before:.4f}; {after:.4f}", after < before)

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(device)
    qkconvert.patch(model, byte_tokenizer(), **fit)
    patched = kl(source, model)
    table.add("`patch`: KL", f"{patched:.4f}", patched < 1.15 * on_cpu)


def train(model, out, device, callbacks=(), resume=None):
    """The Trainer's log, in bf16 with fused AdamW."""
    arguments = TrainingArguments(
        out,
        max_steps=LAST_STEP,
        save_steps=SAVED_STEP,
        logging_steps=1,
        learning_rate=3e-4,
        optim="adamw_torch_fused",
        bf16=True,
        use_cpu=device.type == "cpu",
        disable_tqdm=True,
        report_to=[],
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in text_rows()]
    trainer = Trainer(
        model, arguments, train_dataset=rows, processing_class=byte_tokenizer(), callbacks=list(callbacks)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.data_collator = transformers.default_data_collator
    trainer.train(resume_from_checkpoint=resume)
    return trainer.state.log_history


def check_rescue(table, source, work, device, fit):
    def exploded():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        model.model.layers[1].self_attn.q_proj.weight.data[: model.config.head_dim] *= 200
        return model

    def last(log, key):
        return [entry[key] for entry in log if key in entry][-1]

    untouched = train(exploded(), work / "run", device, [qkconvert.LogitWatch(every=5)])
    new_run = qkconvert.rescue(work / "run", work / "rescued", step=SAVED_STEP, device=device, **fit)
    model = AutoModelForCausalLM.from_pretrained(new_run.model)
    rescued = train(model, work / "rescued", device, [qkconvert.LogitWatch(every=5)], resume=True)

    losses = [[entry["loss"] for entry in log if "loss" in entry][SAVED_STEP:] for log in (untouched, rescued)]
    gap = statistics.mean(losses[1]) - statistics.mean(losses[0])
    table.add("a Trainer rescue in bf16 with fused AdamW: loss over the untouched run's", f"{gap:+.3f}", gap < 0.05)
    before, after = (last(log, "attention/max_logit") for log in (untouched, rescued))
    table.add("`LogitWatch`: peak logit untouched; rescued", f"{before:,.0f}; {after:,.0f}", after < 200 < before)

    watch, checkpoint = qkconvert.LogitWatch(every=5, rescue=True), work / f"run/checkpoint-{SAVED_STEP}"
    by_itself = train(exploded(), work / "by-itself", device, [watch], resume=str(checkpoint))
    peak = last(by_itself, "attention/max_logit")
    table.add("`LogitWatch(rescue=True)`: peak logit at the end", f"{peak:,.0f}", peak < 200)


@contextmanager
def measured(device):
    """Yields a dict that gets the block's seconds, and its peak memory on a GPU in words."""
    found = {"memory": ""}
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    started = time.monotonic()
    yield found
    found["seconds"] = time.monotonic() - started
    if device.type == "cuda":
        found["memory"] = f", with {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB on the GPU"


def time_shape(table, sizes, work, device, fit, healing):
    """Random weights say nothing of fidelity, so the self-check's verdict is left aside."""
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16)
    label = f"{model.num_parameters() / 1e9:.1f}B random parameters"
    model.save_pretrained(work / "shape", max_shard_size="5GB")
    byte_tokenizer().save_pretrained(work / "shape")
    del model
    os.sync()

    with measured(device) as copy:
        shutil.copytree(work / "shape", work / "copy")
        os.sync()  # a conversion flushes its files too
    shutil.rmtree(work / "copy")
    table.add(f"copying {label}", f"{copy['seconds']:.1f} s")

    with measured(device) as run, timed_phases(device) as phases:
        qkconvert.convert(work / "shape", work / "converted", device=device, bias=False, **fit)
    ratio = run["seconds"] / copy["seconds"]
    table.add("`convert` of that", f"{run['seconds']:.1f} s, or {ratio:.1f} times the copy{run['memory']}")
    table.add("by phase", ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in phases.most_common()))

    with measured(device) as run:
        qkconvert.heal(work / "converted", work / "converted-healed", device=device, **healing)
    table.add("`heal` of that", f"{run['seconds']:.0f} s{run['memory']}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--device")
    options = parser.parse_args(arguments)
    device = choose_device(options.device)
    fit, healing = ({"tokens": 1024}, {"tokens": 512}) if options.small else ({}, {})

    table = Table()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    table.add("machine", f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        work = Path(folder)
        source = shutil.copytree(ROOT / "tests/support/trained", work / "trained")
        byte_tokenizer().save_pretrained(source)
        check_verbs(table, source, work, device, fit)
        check_rescue(table, source, work, device, fit)
        time_shape(table, SMALL if options.small else LLAMA_3_8B, work, device, fit, healing)
    return table.failures


if __name__ == "__main__":
    sys.exit(1 if main() else 0)
