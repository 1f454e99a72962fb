"""A loss on each layer's attention, against the source's attention on the same input.

KL at the head mixes every layer's error into every gradient, and what is left after conversion drowns in that noise.
Here each layer gets its own signal, and the backward pass skips the MLPs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .teacher import Teacher

_WINDOWS_PER_IMAGE = 3


class AttentionMatching:
    """Hooks that give each layer the source's q_proj and k_proj, frozen. Build this before the decoder is sharded."""

    def __init__(self, decoder: Any, teacher: Teacher) -> None:
        self._is_on = False
        self._errors: dict[int, Tensor] = {}
        for layer in decoder.layers:
            hook = partial(self._match, _source_attention(layer.self_attn, teacher))
            layer.self_attn.register_forward_hook(hook, with_kwargs=True)
            for norm in (layer.input_layernorm, layer.post_attention_layernorm):
                norm.register_forward_pre_hook(lambda _, args: (args[0].detach(),) if self._is_on else None)
        decoder.norm.register_forward_hook(lambda _, args, output: args[0] if self._is_on else None)
        if images := teacher.embedded_images():
            decoder.get_input_embeddings().register_forward_hook(partial(self._show_images, images))

    @contextmanager
    def on(self) -> Iterator[None]:
        """Turn matching on. This must span the backward pass too, where gradient checkpointing runs layers again."""
        self._is_on = True
        try:
            yield
        finally:
            self._is_on = False

    def loss(self, output: Tensor) -> Tensor:
        """The sum of the layers' relative errors, given the decoder's output."""
        carrier = output.float().mean()
        return torch.stack(list(self._errors.values())).sum() + (carrier - carrier.detach())

    def _show_images(self, images: list[Tensor], _: nn.Module, args: Any, embedded: Tensor) -> Tensor:
        """Open some windows with an image. Their ids say which, so a resumed run and every process choose alike."""
        if not self._is_on:
            return embedded
        embedded = embedded.clone()
        draws = args[0].sum(1) % (_WINDOWS_PER_IMAGE * len(images))
        for row, draw in enumerate(draws.tolist()):
            if draw < len(images):
                opening = images[draw][: embedded.shape[1] * 3 // 4]
                embedded[row, : len(opening)] = opening
        return embedded

    def _match(self, source: nn.Module, attention: Any, args: Any, kwargs: Any, output: Any) -> Any:
        if not self._is_on:
            return None
        with torch.no_grad():
            wanted = source(*args, **kwargs)[0]
        size = wanted.float().square().mean((1, 2)) + 1e-20
        error = ((output[0] - wanted).float().square().mean((1, 2)) / size).mean()
        self._errors[attention.layer_idx] = error.detach()
        # The next layer gets the source's states. The error rides the residual stream as a zero, so that its
        # gradient comes back through the layer's output, which is where FSDP and checkpointing look for it.
        return wanted + (error - error.detach()).to(wanted.dtype), None


def _source_attention(attention: Any, teacher: Teacher) -> nn.Module:
    with torch.device("meta"):
        twin = type(attention)(attention.config, attention.layer_idx)
    twin.q_norm = twin.k_norm = nn.Identity()
    twin.v_proj, twin.o_proj = attention.v_proj, attention.o_proj
    for name in ("q_proj", "k_proj"):
        projection = getattr(twin, name).requires_grad_(False)
        state = {}
        for part in projection.state_dict():
            state[part] = teacher.projection(attention.layer_idx, f"{name}.{part}").to(attention.v_proj.weight.dtype)
        projection.load_state_dict(state, assign=True)
        attention.add_module(f"source_{name}", projection)  # so that it is moved and sharded with its layer
    twin.training = False
    return twin
