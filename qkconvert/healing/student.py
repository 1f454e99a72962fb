"""The converted model with its trainable parts, and its loss."""

import re
from typing import Any

import peft
import torch
from torch import Tensor, nn

from ..checkpoint.checkpoint import Checkpoint
from ..compat import experts_kernel_on, recompute_activations
from ..devices import has_fast_bf16
from ..errors import InputError
from ..families.names import is_gain
from ..fit.styles import BALLAST_GAIN
from ..options import Recipe

LORA_A, LORA_B = ".lora_A.", ".lora_B."  # in the names that PEFT gives its matrices
_LOGITS_PER_CHUNK = 2**24


def training_dtype(device: torch.device) -> torch.dtype:
    """The dtype of the frozen weights. A CPU keeps fp32: bf16's own noise is much of the error left to heal."""
    return torch.bfloat16 if device.type != "cpu" and has_fast_bf16(device) else torch.float32


def lora_config(checkpoint: Checkpoint, recipe: Recipe) -> peft.LoraConfig:
    architecture = checkpoint.architecture
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.rank,
        lora_alpha=recipe.rank,
        lora_bias=recipe.train_biases and architecture.has_qk_bias,
        target_modules=rf"{re.escape(architecture.decoder_path)}.*\.[qk]_proj",  # a vision tower has those too
        modules_to_save=["q_norm"] if architecture.style == "cosine" else ["q_norm", "k_norm"],
    )


def load_decoder(checkpoint: Checkpoint, recipe: Recipe, device: torch.device) -> nn.Module:
    """The decoder stack with LoRA in it. The head stays outside, so that sharding never touches it."""
    architecture = checkpoint.architecture
    with torch.random.fork_rng(devices=[]):
        model = type(architecture.skeleton).from_pretrained(
            checkpoint.location.folder,
            config=checkpoint.config,
            dtype=training_dtype(device),
            experts_implementation=experts_kernel_on(device),
        )
        torch.default_generator.manual_seed(recipe.seed)  # the host's alone: a device's belongs to the caller
        peft.get_peft_model(model, lora_config(checkpoint, recipe))
    decoder = model.get_decoder()
    for parameter in decoder.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()  # updates to a bf16 gain round away
    for index, layer in enumerate(decoder.layers):
        layer.self_attn.attention_dropout = 0.0
        for side in "qk":
            getattr(layer.self_attn, f"{side}_norm").register_forward_hook(lambda _, args, out: out.to(args[0].dtype))
            if architecture.style == "cosine":
                weight = checkpoint.weights[f"{architecture.attention_path(index)}{side}_proj.weight"].load()
                _keep_empty_rows_empty(getattr(layer.self_attn, f"{side}_proj"), weight)
    if recipe.gradient_checkpointing:
        recompute_activations(model, use_reentrant=False)  # the reentrant kind cuts LoRA's gradients
    return decoder


def _keep_empty_rows_empty(projection: Any, weight: Tensor) -> None:
    """Keep LoRA off the rows of zeros, which in the cosine style hide the other side's ballast from the logits."""
    is_used = weight.any(dim=1)
    for lora_b in getattr(projection, "lora_B", {}).values():
        lora_b.register_forward_hook(lambda _, args, out: out * is_used.to(out.device))


class Gains:
    """The norms' trained parameters. Build this once they are sharded: it goes by value, so any shard will do."""

    def __init__(self, decoder: nn.Module, offset: float, may_grow: bool) -> None:
        self._gains = {}
        for name, parameter in decoder.named_parameters():
            if parameter.requires_grad and is_gain(name) and parameter.numel():
                self._gains[name] = parameter
        self._offset = offset
        self._bounds = {} if may_grow else {name: (p.detach() + offset).abs() for name, p in self._gains.items()}

    def hold_ballast(self) -> None:
        """Zero the gradient of the ballast's gains, which keeps it out of the logits. Call this before each step."""
        for name, gain in self._gains.items():
            if gain.grad is None:
                raise InputError(f"{name} gets no gradient.", "Turn off fused norm kernels while healing.")
            gain.grad.mul_((gain.detach() + self._offset).abs() > BALLAST_GAIN)

    @torch.no_grad()
    def hold_ceiling(self) -> None:
        """Keep the ceiling on logits from rising, by letting no gain grow. Call this after each step."""
        for name, bound in self._bounds.items():
            gain = self._gains[name]
            gain.copy_(gain.minimum(bound - self._offset).maximum(-bound - self._offset))


class Head:
    """The frozen head that teacher and student share. It is applied to a few tokens at a time."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        head = checkpoint.architecture.head
        name = head if head and head in checkpoint.weights else checkpoint.architecture.embedding
        self.weight = checkpoint.weights[name].load().to(device, training_dtype(device))
        self.weight /= checkpoint.architecture.family.logit_divisor(checkpoint.architecture.text)

    def log_probs(self, hidden_ND: Tensor) -> Tensor:
        return (hidden_ND.to(self.weight.dtype) @ self.weight.T).float().log_softmax(-1)

    def kl(self, teacher: Tensor, student: Tensor) -> Tensor:
        """The mean KL. Its gradient is worked out chunk by chunk here, so no logits are kept for the backward pass."""
        teacher_ND, student_ND = teacher.flatten(0, -2), student.flatten(0, -2)
        total, gradients = student_ND.new_zeros((), dtype=torch.float32), []
        step = max(1, _LOGITS_PER_CHUNK // len(self.weight))
        with torch.no_grad():
            for teacher_part, student_part in zip(teacher_ND.split(step), student_ND.split(step), strict=True):
                wanted, given = self.log_probs(teacher_part), self.log_probs(student_part)
                wanted_p = wanted.exp()
                total += wanted.sub_(given).mul_(wanted_p).sum()
                if student.requires_grad:
                    gradients.append(given.exp_().sub_(wanted_p).to(self.weight.dtype) @ self.weight)
        if gradients:
            carrier = (student_ND.float() * torch.cat(gradients).float()).sum()
            total = total + (carrier - carrier.detach())
        return total / len(student_ND)
