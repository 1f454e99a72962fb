"""Time and memory for carrying a run's optimizer state, against a plain copy of the same files. Needs Linux.

    python -m benchmarks.cost.state WORK_FOLDER [FORMAT ...]
    python -m benchmarks.cost.state WORK_FOLDER ranks

Each format is saved with 0.5 GB and then 5 GB of Adam's moments, for Llamas that differ only in depth. It needs 25 GB
of disk. The fit isn't timed, so the quickest one is used.
Times are given into the page cache, and on to the disk. `ranks` compares ZeRO 3 on 8 ranks and on 256, at two widths.
"""

import multiprocessing
import re
import shutil
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import qkconvert
from qkconvert.files import flush
from qkconvert.output import staging
from qkconvert.resume.run import SavedRun

DEPTHS = 4, 41
RANKS_SIZES = (4, 1024), (1, 4096)  # depth and width. The second layer is about an 8B model's
ROUNDS = 3  # writing to pages that a virtual machine has not yet touched can take several times as long
WIDTH, MLP_RATIO = 1024, 4
LARGEST_STATE = 2 * 4 * MLP_RATIO * WIDTH**2


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    added_bytes: int  # to the resident memory, at its peak


def save_model(folder, depth, width):
    """Returns the model, of which `folder` now has the config and a tokenizer."""
    vocabulary = {character: i for i, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 64}
    sizes = {"hidden_size": width, "intermediate_size": MLP_RATIO * width, "num_hidden_layers": depth}
    config = LlamaConfig(vocab_size=256, **sizes, **heads)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    noise = torch.randn(MLP_RATIO * width**2) * 0.02
    weights = {name: noise[: p.numel()].view(p.shape) + (p.ndim == 1) for name, p in model.named_parameters()}
    model.load_state_dict(weights, assign=True)
    return model


def adam_moments(weight):
    """As after many steps."""
    return {"step": torch.tensor(900.0), "exp_avg": weight * 1e-3, "exp_avg_sq": weight.square() * 1e-4}


def adam_state(model):
    return {name: adam_moments(weight) for name, weight in model.state_dict().items()}


def adam_group(keys):
    return torch.optim.AdamW([torch.zeros(1)], weight_decay=0).state_dict()["param_groups"][0] | {"params": list(keys)}


def save_optimizer_pt(folder, model):
    model.save_pretrained(folder)
    states = dict(enumerate(adam_state(model).values()))
    torch.save({"state": states, "param_groups": [adam_group(states)]}, folder / "optimizer.pt")
    return [folder / "optimizer.pt"]


def save_distributed(folder, model):
    states = adam_state(model)
    optimizer = {"state": states, "param_groups": [adam_group(states)]}
    dcp.save({"model": model.state_dict(), "optimizer": optimizer}, checkpoint_id=folder, no_dist=True)
    return list(folder.glob("*.distcp"))


def save_zero_3(folder, model, ranks=4):
    """As DeepSpeed saves a bf16 run without gathered weights, in the Trainer's two groups."""
    weights = model.state_dict()
    groups = [[name for name in weights if weights[name].ndim == ndim] for ndim in (2, 1)]
    model_states = {
        "module": {name: torch.empty(0, dtype=torch.bfloat16) for name in weights},
        "param_shapes": [{name: weights[name].shape for name in group} for group in groups],
        "buffer_names": [],
        "global_steps": 900,
        "dp_world_size": ranks,
        "mp_world_size": 1,
        "ds_config": {},
    }
    save = folder / "global_step900"
    save.mkdir()
    for rank in range(ranks):
        masters = [torch.cat([weights[name].view(ranks, -1)[rank] for name in group]) for group in groups]
        optimizer = {
            "state": dict(enumerate(map(adam_moments, masters))),
            "param_groups": [adam_group([0]), adam_group([1])],
        }
        zero = {
            "zero_stage": 3,
            "partition_count": ranks,
            "optimizer_state_dict": optimizer,
            "fp32_flat_groups": masters,
        }
        torch.save({"optimizer_state_dict": zero}, save / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        torch.save(model_states, save / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    return list(save.iterdir())


# Each saves a model's run in a folder, and returns the files that carrying it writes again.
FORMATS = {"optimizer.pt": save_optimizer_pt, "distributed": save_distributed, "zero3": save_zero_3}


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def cost_of(work, *arguments):
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    resident, started, cpu_started = memory("VmRSS"), time.perf_counter(), time.process_time()
    work(*arguments)
    return Cost(time.perf_counter() - started, time.process_time() - cpu_started, memory("VmHWM") - resident)


def copy(files, folder):
    folder.mkdir()
    for number, file in enumerate(files):
        shutil.copyfile(file, folder / str(number))


def flush_all(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            flush(path)


def save(kind, folder, depth, width=WIDTH, *ranks):
    files = FORMATS[kind](folder, save_model(folder, depth, width), *ranks)
    flush_all(folder)
    return files


def remove(paths):
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def measure(folder, files):
    """One conversion, in which a copy and the carry take turns. The quickest of each counts, and the most memory."""
    costs = {}
    write_state, seal = SavedRun.write_state, staging.seal

    def copy_and_write(run, staged, converted):
        flush_all(staged)
        weights, rounds = set(staged.iterdir()), {"copy": [], "carry": []}
        for _ in range(ROUNDS):
            remove(set(staged.iterdir()) - weights)
            rounds["copy"].append((cost_of(copy, files, folder / "copy"), cost_of(flush_all, folder / "copy")))
            remove([folder / "copy"])
            rounds["carry"].append((cost_of(write_state, run, staged, converted), cost_of(flush_all, staged)))
        for name, pairs in rounds.items():
            costs[name], costs[f"{name}'s flush"] = min(pairs, key=lambda pair: pair[0].seconds + pair[1].seconds)
        costs["added"] = max(cost.added_bytes for cost, _ in rounds["carry"])

    SavedRun.write_state = copy_and_write
    staging.seal = lambda files: costs.update(digest=cost_of(seal, files))
    qkconvert.convert(folder / "run", folder / "out", init="rms", tokens=64, seq_len=16, max_logit="none")
    return costs


def in_a_fresh_process(work, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(work, arguments)


def describe(costs):
    copied, carried = costs["copy"], costs["carry"]
    yield f"carrying adds {costs['added'] / 1e6:.0f} MB to the resident memory"
    times = {
        "seconds": (carried.seconds, copied.seconds),
        "CPU seconds": (carried.cpu_seconds, copied.cpu_seconds),
        "seconds to the disk": (
            carried.seconds + costs["carry's flush"].seconds,
            copied.seconds + costs["copy's flush"].seconds,
        ),
    }
    for unit, (carrying, copying) in times.items():
        yield f"{carrying:.1f} {unit}, {carrying / copying:.1f} × the copy's {copying:.1f}"
    yield f"the SHA-256 of the whole output then takes {costs['digest'].cpu_seconds:.1f} CPU seconds"


def compare_ranks(work, depth, width):
    seconds = {}
    for ranks in (8, 256):
        folder = Path(work, f"ranks-{ranks}")
        folder.mkdir(parents=True)
        try:
            files = in_a_fresh_process(save, "zero3", folder / "run", depth, width, ranks)
            size = sum(file.stat().st_size for file in files)
            seconds[ranks] = in_a_fresh_process(measure, folder, files)["carry"].cpu_seconds
        finally:
            shutil.rmtree(folder)
        print(f"Width {width}, {ranks} ranks, {size / 1e9:.1f} GB: {seconds[ranks]:.1f} CPU seconds", flush=True)
    print(f"256 ranks take {seconds[256] / seconds[8]:.2f} times as long as 8.")


def main(work, *kinds):
    print(f"The largest parameter's state is {LARGEST_STATE / 1e6:.0f} MB.")
    for kind in kinds or FORMATS:
        for depth in DEPTHS:
            folder = Path(work, f"{kind}-{depth}")
            folder.mkdir(parents=True)
            try:
                files = in_a_fresh_process(save, kind, folder / "run", depth)
                size = sum(file.stat().st_size for file in files)
                costs = in_a_fresh_process(measure, folder, files)
            finally:
                shutil.rmtree(folder)
            print(f"{kind}, {size / 1e9:.1f} GB:", *describe(costs), sep="\n  ", flush=True)


if __name__ == "__main__":
    if sys.argv[2:] == ["ranks"]:
        for size in RANKS_SIZES:
            compare_ranks(sys.argv[1], *size)
    else:
        main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
