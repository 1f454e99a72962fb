"""Hold at zero an `o_proj.bias` that Qwen3's class adds beside those of q, k and v. vLLM drops it without a word."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import unserializable_hook

from .parts import decoder, is_converted, largest_of_all_processes, unwrapped
from .stored import stored_names


class HeldBiases:
    """They stay trainable and in their groups, so that DDP is content and the optimizer's state loads without us."""

    def __init__(self, model: nn.Module) -> None:
        self._biases = _placeholders(model)
        self._hooks = [bias.register_hook(_no_gradient) for bias in self._biases]

    @torch.no_grad()
    def reset(self) -> None:
        """After each step. FSDP's gradients pass the hooks by, and stored moments would move a bias without any."""
        for bias in self._biases:
            bias.zero_()

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()


@unserializable_hook
def _no_gradient(gradient: Tensor) -> Tensor:
    """Keeps a bias out of the norm by which all gradients are clipped, as it was in the source."""
    return torch.zeros_like(gradient)


def _placeholders(model: nn.Module) -> list[nn.Parameter]:
    """The config doesn't tell them from a Llama's real ones, but those are zero only until v's biases first move."""
    outputs, values = _biases(model, "o_proj"), _biases(model, "v_proj")
    if not is_converted(model) or not any(bias.requires_grad for bias in outputs) or _any_nonzero(outputs):
        return []
    names = stored_names(Path(folder)) if (folder := unwrapped(model).name_or_path) else set()
    never_stored = bool(names) and not any(name.endswith("o_proj.bias") for name in names)
    return [bias for bias in outputs if bias.requires_grad] if _any_nonzero(values) or never_stored else []


def _biases(model: nn.Module, projection: str) -> list[nn.Parameter]:
    endings = f"{projection}.bias", f"{projection}.base_layer.bias"
    return [parameter for name, parameter in decoder(model).named_parameters() if name.endswith(endings)]


def _any_nonzero(biases: list[nn.Parameter]) -> bool:
    shards = [bias.to_local() if isinstance(bias, DTensor) else bias for bias in biases]
    found = any(shard.any() for shard in shards)
    return bool(biases) and bool(largest_of_all_processes(torch.tensor(int(found), device=shards[0].device)))
