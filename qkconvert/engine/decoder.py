"""A model in pieces: transformers' own layers, masks and RoPE, given weights only when they are needed."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

from ..checkpoint.config import skeleton
from ..checkpoint.tensors import Tensors
from ..errors import InputError
from ..families.table import FAMILIES, expert_parts
from ..names import EMBEDDING, FINAL_NORM, HEAD, layer_prefix


class Decoder:
    def __init__(self, config: PreTrainedConfig, tensors: Tensors, device: torch.device) -> None:
        self.tensors, self.device = tensors, device
        self._trunk = skeleton(config).model
        self.config = self._trunk.config
        self.depth: int = config.num_hidden_layers
        self.rotary = type(self._trunk.rotary_emb)(self.config).to(device)

    def embed(self, windows: Sequence[Tensor]) -> Iterator[Tensor]:
        """Each window's first hidden states. Only the rows in use are held."""
        used = torch.cat(list(windows)).unique()
        rows, start = [], 0
        for block in self.tensors.row_blocks(EMBEDDING):
            rows.append(block[used[(used >= start) & (used < start + len(block))] - start].cpu())
            start += len(block)
        table = torch.cat(rows)
        return (table[torch.searchsorted(used, ids)][None].float() for ids in windows)

    def layer(self, index: int, given: Mapping[str, Tensor] | None = None) -> "Layer":
        """Load a layer in fp32. Tensors in `given` are shared rather than read."""
        module = copy.deepcopy(self._trunk.layers[index], {id(self.config): self.config})
        given = given or {}
        state = {
            name: given[name].to(self.device, torch.float32) if name in given else self.read(index, name, shape)
            for name, shape in self.shapes(index).items()
        }
        module.load_state_dict(state, assign=True)
        return Layer(self, index, module)

    def shapes(self, index: int) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in self._trunk.layers[index].state_dict().items()}

    def read(self, index: int, local_name: str, shape: torch.Size) -> Tensor:
        """One of a layer's tensors, as transformers would load it in fp32."""
        name = layer_prefix(index) + local_name
        if name in self.tensors:
            return self.tensors.read(name).to(self.device).float()
        if name.endswith("o_proj.bias"):  # Qwen3 has one where Qwen2 has none
            return torch.zeros(shape, device=self.device)
        fused = torch.empty(shape, device=self.device)
        for expert, parts in zip(fused, expert_parts(name, len(fused)), strict=True):
            for rows, part in zip(expert.chunk(len(parts)), parts, strict=True):
                rows.copy_(self.tensors.read(part))
        return fused

    def final_norm(self) -> nn.Module:
        norm = copy.deepcopy(self._trunk.norm)
        norm.load_state_dict({"weight": self.tensors.read(FINAL_NORM).to(self.device).float()}, assign=True)
        return norm

    def head_blocks(self) -> Iterator[Tensor]:
        for block in self.tensors.row_blocks(HEAD if HEAD in self.tensors else EMBEDDING):
            yield block.to(self.device).float()


class Layer:
    """One decoder layer, called on hidden states: [windows, tokens, hidden]."""

    def __init__(self, decoder: Decoder, index: int, module: Any) -> None:
        self.decoder, self.index, self.module = decoder, index, module
        self.attention = module.self_attn

    def __call__(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.decoder.device, self.attention.q_proj.weight.dtype)
        output = self.module(hidden, attention_mask=self._mask(hidden), position_embeddings=self.rope(hidden))
        if not output.isfinite().all():
            broken = (name for name, tensor in self.module.state_dict().items() if not tensor.isfinite().all())
            culprit = layer_prefix(self.index) + next(broken, "output")
            raise InputError(f"{culprit} holds NaN or infinity.", "Use a checkpoint that runs with finite values.")
        return output

    def attention_input(self, hidden: Tensor) -> Tensor:
        return self.module.input_layernorm(hidden.to(self.decoder.device))

    def rope(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.decoder.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])

    def visible(self, hidden: Tensor) -> Tensor:
        """Which keys each query may see: [tokens, tokens]."""
        return self._mask(hidden, allow_is_causal_skip=False)[0, 0]

    def _mask(self, hidden: Tensor, **options: bool) -> Any:
        config = self.decoder.config
        family = FAMILIES.get(config.model_type)
        slides = family.slides(config, self.index) if family else self.attention.sliding_window is not None
        create = create_sliding_window_causal_mask if slides else create_causal_mask
        return create(config, hidden, None, None, **options)
