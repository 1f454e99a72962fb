"""A model in pieces: its class's own forward, with weights only for the part that is running.

The model is built with stubs in place of its decoder layers. Run up to the stubs, it gives the first hidden states and
all that each layer is called with. Run from the last stub on, it gives the logits. So no step is written twice.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from ..compat import one_rotation
from ..data.windows import Window
from ..devices import return_freed_memory
from ..errors import InputError, NotFinite
from ..families.architecture import Architecture, expert_parts
from ..families.names import is_output_bias
from ..lazy import Tensors
from ..results.record import LayerCooling
from . import attention
from .attention import Observer
from .tower import Tower, assign


class Call(NamedTuple):
    """What a layer is given beside the hidden states: its mask, RoPE and positions."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Reached(Exception):
    """The model has called its last stub."""


class Model:
    def __init__(self, architecture: Architecture, tensors: Tensors, device: torch.device) -> None:
        self.architecture, self.tensors, self.device = architecture, tensors, device
        with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
            self._without_layers = architecture.build()
        decoder = self._without_layers.get_decoder()
        self._config = decoder.config
        self._config._attn_implementation_internal = self._without_layers.config._attn_implementation_internal = (
            attention.NAME
        )
        self._config.pad_token_id = 0  # a classifier takes no batch without one, and nothing here is padded
        self._layers = architecture.layers_of(self._without_layers)
        self._stub: Any = None
        decoder.layers = nn.ModuleList(map(self._stub_for, self._layers))
        for module in self._without_layers.modules():
            module._buffers.update({name: buffer.to(device) for name, buffer in module.named_buffers(recurse=False)})
        for name, parameter in self._without_layers.state_dict().items():
            if architecture.is_outside_layers(name):
                self._assign(name, self.read(name, parameter.shape))
        self._tower = Tower(self._without_layers, architecture, tensors, device)
        self._embedding = self._without_layers.get_input_embeddings()
        self._embedding.padding_idx = None
        self._embedding.register_forward_pre_hook(lambda _, args: torch.searchsorted(self._known_ids, args[0]))

    def embed(self, batches: Sequence[Sequence[Window]]) -> Iterator[tuple[Tensor, list[Call]]]:
        """For each batch of windows of one length, the first layer's input and each layer's call.

        A window with images or positions of its own is a batch by itself.
        """
        self._hold_embedding(torch.cat([window.ids for batch in batches for window in batch]).unique())
        for batch in batches:
            ids = torch.stack([window.ids for window in batch]).to(self.device)
            images = {name: tensor.to(self.device) for name, tensor in batch[0].images.items()}
            spread = {}
            if batch[0].positions:  # without a mask, transformers takes a jump in position for a new document
                spread = {"position_ids": ids.new_tensor([batch[0].positions]), "attention_mask": torch.ones_like(ids)}
            with self._tower.running() if images else nullcontext():
                embedded = self._up_to_the_layers(input_ids=ids, **images, **spread)
            yield embedded
        self._hold_embedding(torch.tensor([0]))

    def layer(self, index: int, given: Mapping[str, Tensor] | None = None) -> "Layer":
        """Load a layer in fp32. Tensors in `given`, by their names within the layer, are shared rather than read."""
        module = copy.deepcopy(self._layers[index], {id(self._config): self._config})
        given, path = given or {}, self.architecture.layer_path(index)
        state = {
            name: given[name].to(self.device, torch.float32) if name in given else self.read(path + name, t.shape)
            for name, t in module.state_dict().items()
        }
        module.load_state_dict(state, assign=True)
        return Layer(self, index, module.to(self.device))

    def unembed(self, hidden_ND: Tensor) -> Iterator[Tensor]:
        """What the model returns for each of the last layer's outputs. Logits come a block of columns at a time."""
        head = self.architecture.head
        if head is None:
            yield self._from_the_layers_on(hidden_ND)
            return
        start, bias = 0, head.replace("weight", "bias")
        for rows in self.tensors[head if head in self.tensors else self.architecture.embedding].rows():
            return_freed_memory()
            self._assign(head, rows)
            if bias in self.tensors:
                self._assign(bias, self.tensors[bias].load()[start : start + len(rows)])
            start += len(rows)
            yield self._from_the_layers_on(hidden_ND)

    def last_norm(self, hidden: Tensor) -> Tensor:
        return self._without_layers.get_decoder().norm(hidden.to(self.device))

    def read(self, name: str, shape: torch.Size) -> Tensor:
        """A tensor as transformers would load it in fp32."""
        if name in self.tensors:
            return self.tensors[name].load().to(self.device).float()
        if is_output_bias(name):  # Qwen3 has one where Qwen2 has none
            return torch.zeros(shape, device=self.device)
        fused = torch.empty(shape, device=self.device)
        for expert, parts in zip(fused, expert_parts(name, len(fused)), strict=True):
            for rows, part in zip(expert.chunk(len(parts)), parts, strict=True):
                rows.copy_(self.tensors[part].load())
        return fused

    def _stub_for(self, layer: nn.Module) -> nn.Module:
        stub = copy.copy(layer)  # the model may look at a layer's attributes
        stub.forward = lambda *args, **kwargs: self._stub(*args, **kwargs)
        return stub

    def _up_to_the_layers(self, **inputs: Tensor) -> tuple[Tensor, list[Call]]:
        states, calls = [], []

        def note(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            states.append(hidden_states)
            calls.append(Call(args, kwargs))
            if len(calls) == len(self._layers):
                raise _Reached
            return hidden_states

        self._stub = note
        with suppress(_Reached):
            self._without_layers(**inputs, use_cache=False)
        self._stub = None
        return states[0], calls

    def _from_the_layers_on(self, hidden_ND: Tensor) -> Tensor:
        """Each token goes as a text of its own, so a classifier scores every prefix of a window."""
        self._stub = partial(lambda hidden, *args, **kwargs: hidden, hidden_ND[:, None].to(self.device))
        output = self._without_layers(
            input_ids=self._known_ids.new_zeros(len(hidden_ND), 1), use_cache=False, return_dict=True
        )
        self._stub = None
        return (output.logits if "logits" in output else output.last_hidden_state).flatten(1)

    def _hold_embedding(self, ids: Tensor) -> None:
        """Only these rows, in rising order."""
        rows, start = [], 0
        for block in self.tensors[self.architecture.embedding].rows():
            rows.append(block[ids[(ids >= start) & (ids < start + len(block))] - start].cpu())
            if (start := start + len(block)) > ids[-1]:
                break
        self._known_ids = ids.to(self.device)
        self._assign(self.architecture.embedding, torch.cat(rows))

    def _assign(self, name: str, tensor: Tensor) -> None:
        assign(self._without_layers, name, tensor.to(self.device).float())


@dataclass(frozen=True)
class Layer:
    """One decoder layer, called on hidden states: [windows, tokens, hidden]."""

    model: Model
    index: int
    module: Any
    query_factors: Tensor | None = None

    @property
    def attention(self) -> Any:
        return self.module.self_attn

    def rotation(self, call: Call) -> list[Tensor]:
        """The cos and sin of its RoPE, as [windows, tokens, channels]."""
        return one_rotation(call.kwargs["position_embeddings"], self.model.architecture.text)

    def cooled(self, cooling: LayerCooling) -> "Layer":
        """The same weights, with the queries scaled on their way to the logits."""
        if not cooling:
            return self
        architecture = self.model.architecture
        heads = torch.tensor([cooling.heads.get(i, 1.0) for i in range(architecture.text.num_attention_heads)])
        channels = torch.tensor([cooling.channels.get(i, 1.0) for i in range(architecture.head_dim)])
        return replace(self, query_factors=(heads[:, None, None] * channels).to(self.model.device))

    def __call__(self, hidden: Tensor, call: Call, observe: Observer | None = None) -> Tensor:
        dtype, kwargs = next(self.module.parameters()).dtype, dict(call.kwargs)
        if dtype != torch.float32:  # as the model's own RoPE would be
            kwargs["position_embeddings"] = tuple(part.to(dtype) for part in kwargs["position_embeddings"])
        token = attention.running.set((self.query_factors, observe))
        try:
            return self.module(hidden.to(self.model.device, dtype), *call.args, **kwargs)
        finally:
            attention.running.reset(token)

    def not_finite(self) -> InputError:
        broken = (name for name, tensor in self.module.state_dict().items() if not tensor.isfinite().all())
        culprit = self.model.architecture.layer_path(self.index) + next(broken, "output")
        return NotFinite(f"{culprit} holds NaN or infinity.", "Use a checkpoint that runs with finite values.")
