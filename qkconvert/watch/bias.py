"""Hold at zero an `o_proj.bias` that Qwen3's class adds beside those of q, k and v. vLLM drops it without a word."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import unserializable_hook

from ..families.names import is_bias_of, is_output_bias
from ..live.swapping import UNUSED_OUTPUT_BIAS
from .checkpoints import stored_names
from .parts import decoder, device_of, is_converted, is_true_anywhere, setting, unwrapped


class HeldBiases:
    """They stay trainable and in their groups, so that DDP is content and the optimizer's state loads without us."""

    def __init__(self, model: nn.Module) -> None:
        self._biases = [bias for bias in _placeholders(model) if bias.requires_grad]
        self._hooks = [bias.register_hook(_no_gradient) for bias in self._biases]

    @torch.no_grad()
    def reset(self) -> None:
        """Call after each step. FSDP's gradients pass the hooks by, and stored moments move a bias without any."""
        for bias in self._biases:
            bias.zero_()

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()


@unserializable_hook
def _no_gradient(gradient: Tensor) -> Tensor:
    """Keep a bias out of the norm by which all gradients are clipped, as it was in the source."""
    return torch.zeros_like(gradient)


def _placeholders(model: nn.Module) -> list[nn.Parameter]:
    """The output biases, unless they are a Llama's real ones or have trained already."""
    outputs = biases_of(model, "o_proj")
    if not is_converted(model) or not outputs or _any_nonzero(outputs, model):
        return []
    if setting(model, UNUSED_OUTPUT_BIAS):
        return outputs
    if _any_nonzero(biases_of(model, "v_proj"), model):  # real output biases are zero only until these first move
        return outputs
    folder = unwrapped(model).name_or_path
    stored = stored_names(Path(folder)) if folder else set()
    return outputs if stored and not any(map(is_output_bias, stored)) else []


def biases_of(model: nn.Module, projection: str) -> list[nn.Parameter]:
    return [parameter for name, parameter in decoder(model).named_parameters() if is_bias_of(name, projection)]


def _any_nonzero(biases: list[nn.Parameter], model: nn.Module) -> bool:
    shards = [bias.to_local() if isinstance(bias, DTensor) else bias for bias in biases]
    return is_true_anywhere(any(shard.any() for shard in shards), device_of(model))
