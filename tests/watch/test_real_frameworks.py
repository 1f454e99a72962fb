"""Runs that explode in real frameworks, each at its own pins. scripts/framework-env sets those up on first use."""

import functools
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
import yaml
from test_watch_rescue import TEXT

pytestmark = pytest.mark.slow

STEPS, EVERY, SAVE_STEPS, LENGTH = 24, 4, 8, 128
# Nothing but the learning rate makes the logits explode.
SHARED = {"output_dir": "run", "learning_rate": 0.1, "max_steps": STEPS, "save_steps": SAVE_STEPS, "logging_steps": 1}
SHARED |= {"warmup_steps": 0, "weight_decay": 0.0, "bf16": False, "fp16": False, "seed": 0}
TRAINER = SHARED | {"per_device_train_batch_size": 4, "lr_scheduler_type": "linear", "optim": "adamw_torch"}
TRAINER |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True}


@dataclass(frozen=True)
class Framework:
    command: tuple[str, ...]  # which the YAML's name follows
    settings: dict
    savings: dict  # packing, padding-free batches and gradient checkpointing, as far as they run on a CPU


FRAMEWORKS = {
    "llamafactory": Framework(
        ("llamafactory-cli", "train"),
        TRAINER
        | {"model_name_or_path": "source", "stage": "sft", "do_train": True, "finetuning_type": "full"}
        | {"dataset": "chats", "dataset_dir": ".", "template": "default", "cutoff_len": LENGTH}
        | {"overwrite_output_dir": True, "disable_gradient_checkpointing": True},
        {"packing": True, "neat_packing": True, "disable_gradient_checkpointing": False},
    ),
    "axolotl": Framework(
        ("axolotl", "train"),
        SHARED
        | {"base_model": "source", "model_type": "LlamaForCausalLM", "special_tokens": {"pad_token": "</s>"}}
        | {"datasets": [{"path": "chats.jsonl", "type": "chat_template"}], "dataset_num_proc": 1}
        | {"sequence_len": LENGTH, "micro_batch_size": 4, "gradient_accumulation_steps": 1}
        | {"optimizer": "adamw_torch", "lr_scheduler": "linear", "attn_implementation": "sdpa"},
        {"sample_packing": True, "gradient_checkpointing": True},
    ),
    "ms-swift": Framework(
        ("swift", "sft"),
        TRAINER
        | {"model": "source", "model_type": "llama", "template": "default", "tuner_type": "full"}
        | {"dataset": "chats.jsonl", "max_length": LENGTH, "torch_dtype": "float32", "dataloader_num_workers": 0}
        | {"gradient_accumulation_steps": 1, "gradient_checkpointing": False}
        | {"check_model": False},  # or it asks ModelScope about the model
        {"gradient_checkpointing": True},  # it packs only with flash attention
    ),
    "trl": Framework(
        ("trl", "sft", "--config"),
        TRAINER
        | {"model_name_or_path": "source", "datasets": [{"path": "json", "data_files": "chats.jsonl"}]}
        | {"max_length": LENGTH, "gradient_checkpointing": False},
        {"packing": True, "padding_free": True, "gradient_checkpointing": True},
    ),
}


@functools.cache
def environment_of(name):
    set_up = subprocess.run([tiny.ROOT / "scripts/framework-env", name], check=True, stdout=subprocess.PIPE, text=True)
    return Path(set_up.stdout.strip())


@dataclass(frozen=True)
class User:
    """Someone with a framework, a model and a data set in `folder`."""

    name: str
    folder: Path
    environment: Path

    def at_each_start(self, code):
        """The variable that has every Python run this first."""
        (self.folder / "site").mkdir()
        (self.folder / "site/sitecustomize.py").write_text(code)
        return {"PYTHONPATH": str(self.folder / "site")}

    def run(self, *command, **variables):
        variables |= {"PATH": f"{self.environment / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        variables |= {"DS_ACCELERATOR": "cpu", "AXOLOTL_DO_NOT_TRACK": "1", "USE_HF": "1"}
        variables |= {cache: str(self.folder / "cache") for cache in ("HF_HOME", "MODELSCOPE_CACHE")}
        output = {"capture_output": True, "text": True, "timeout": 900}
        return subprocess.run(command, cwd=self.folder, env=os.environ | variables, **output)

    def train(self, settings, *launcher, **variables):
        text = yaml.safe_dump(settings)
        (self.folder / "run.yaml").write_text(text)
        done = self.run(*launcher, *FRAMEWORKS[self.name].command, "run.yaml", **variables)
        (self.folder / "output.txt").write_text(done.stdout + done.stderr)
        assert (self.folder / "run.yaml").read_text() == text
        return done

    def last_checkpoint(self):
        (found,) = (self.folder / "run").rglob(f"checkpoint-{STEPS}")
        return found


def user_of(name, folder, installed=None):
    tiny.load(tiny.TRAINED).save_pretrained(folder / "source")
    tiny.tokenizer().save_pretrained(folder / "source")
    text = " ".join(TEXT.encode("ascii", "ignore").decode().split())
    with (folder / "chats.jsonl").open("w") as chats:
        for row in range(400):  # short and uneven, so that there is something to pack
            start = 60 * row
            turns = {"user": text[start : start + 8], "assistant": text[start + 8 : start + 20 + row % 40]}
            print(json.dumps({"messages": [{"role": role, "content": turns[role]} for role in turns]}), file=chats)
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    chats = {"file_name": "chats.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    (folder / "dataset_info.json").write_text(json.dumps({"chats": chats}))  # LLaMA-Factory's list
    return User(name, folder, environment_of(installed or name))


def watching(*flags):
    return "qkconvert", "watch", *flags, "--every", str(EVERY), "--"


def assert_success(done):
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def logged(checkpoint, key):
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    return {entry["step"]: entry[key] for entry in history if key in entry}


def assert_rescued(user, done):
    assert_success(done)
    last = user.last_checkpoint()
    peaks, rescues = logged(last, "attention/max_logit"), list(logged(last, "rescue/ceiling"))
    print(f"{user.name}: rescued at {rescues}, peaks {peaks}")
    assert list(peaks) == list(range(EVERY, STEPS + 1, EVERY))
    assert rescues and peaks[STEPS] < 100 < peaks[rescues[0]]
    assert type(tiny.load(last)).__name__ == "Qwen3ForCausalLM"


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_run_is_rescued_under_the_launcher(name, tmp_path):
    user, framework = user_of(name, tmp_path), FRAMEWORKS[name]
    assert_rescued(user, user.train(framework.settings | framework.savings, *watching("--rescue")))


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_failed_run_resumes_with_only_the_printed_changes(name, tmp_path):
    user, settings = user_of(name, tmp_path), FRAMEWORKS[name].settings
    assert_success(user.train(settings, *watching()))
    failed = user.last_checkpoint()
    old_peaks, old_losses = logged(failed, "attention/max_logit"), logged(failed, "loss")
    assert old_peaks[STEPS] > 100
    failed.rename(tmp_path / "never-reached")

    assert_success(done := user.run("qkconvert", "rescue", "run", "--out", "new", "--tokens", "2048", "--json"))
    result = json.loads(done.stdout)
    step, printed = result["resume"]["step"], result["settings"]
    assert (result["resume"]["lost"], "optimizer" in result["resume"]["parts"]) == ([], True)
    kept = {key: value for key, value in settings.items() if key not in printed["deleted"]}
    assert_success(user.train(kept | printed["changes"], *watching()))

    last = tmp_path / f"new/checkpoint-{STEPS}"  # where another rescue would look
    peaks, losses = logged(last, "attention/max_logit"), logged(last, "loss")
    print(f"{name}: resumed at {step} with {printed}, peaks {old_peaks} then {peaks}")
    assert list(losses) == list(range(1, STEPS + 1))
    assert all(losses[earlier] == old_losses[earlier] for earlier in range(1, step + 1))  # it didn't start over
    assert losses[step + 1] == pytest.approx(old_losses[step + 1], abs=0.3)
    assert peaks[STEPS] < 100
    assert type(tiny.load(last)).__name__ == "Qwen3ForCausalLM"


NO_COMPILING = """
import os
if "LOCAL_RANK" in os.environ:
    import deepspeed
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # optional, and slow to compile
"""


def test_a_run_under_deepspeed_is_rescued_and_restarted(tmp_path):
    user = user_of("llamafactory", tmp_path)
    zero = {"stage": 2, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    config = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    (tmp_path / "zero.json").write_text(json.dumps(config | {"zero_optimization": zero}))
    settings = FRAMEWORKS[user.name].settings | {"deepspeed": "zero.json", "ddp_backend": "gloo"}
    variables = user.at_each_start(NO_COMPILING) | {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"}
    done = user.train(settings, *watching("--rescue"), **variables)
    assert_rescued(user, done)
    assert "Starting the command again" in done.stderr
    assert len(list(user.last_checkpoint().glob("global_step*/*_optim_states.pt"))) == 2


def test_a_leftover_model_type_stops_axolotl_before_the_first_step(tmp_path, converted_of):
    user = user_of("axolotl", tmp_path)
    leftover = {"base_model": str(converted_of("mistral")), "model_type": "MistralForCausalLM", "save_steps": 1}
    done = user.train(FRAMEWORKS[user.name].settings | leftover, *watching())
    assert done.returncode != 0
    assert "loaded as MistralForCausalLM, which drops its QK-norm" in done.stdout + done.stderr
    assert list((tmp_path / "run").glob("checkpoint-*")) == []


# Triton's interpreter runs Liger's kernels on a CPU, but lacks this one function of CUDA's library.
RSQRT = """
import triton.language as tl, triton.language.extra.libdevice as libdevice
libdevice.rsqrt = lambda x: tl.rsqrt(x)
"""
LIGER = {
    "axolotl": {"plugins": ["axolotl.integrations.liger.LigerPlugin"], "micro_batch_size": 1}
    | {f"liger_{kernel}": True for kernel in ("rope", "rms_norm", "glu_activation", "fused_linear_cross_entropy")},
    "trl": {"use_liger_kernel": True, "per_device_train_batch_size": 1},
}


@pytest.mark.parametrize("name", LIGER)
def test_a_run_with_liger_is_rescued(name, tmp_path):
    """axolotl replaces the classes before it loads the model, and the Trainer patches the loaded one."""
    user = user_of(name, tmp_path, installed="axolotl")  # which comes with Liger and TRL
    variables = user.at_each_start(RSQRT) | {"TRITON_INTERPRET": "1"}
    assert_rescued(user, user.train(FRAMEWORKS[name].settings | LIGER[name], *watching("--rescue"), **variables))
    config = json.loads((user.last_checkpoint() / "config.json").read_text())
    assert config["pretraining_tp"] == 1  # which only Liger's forward reads
