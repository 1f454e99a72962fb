"""Everything that differs between models, behind one object. No other package tests a model type or spells a path."""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from .family import Family, NoTargetError, TensorTransform, head_size
from .folded import FOLDED
from .names import QK_PROJECTIONS
from .table import SOURCES, TARGETS
from .targets import SLIDING
from .tasks import task_of

_TRAINERS_WRAPPERS = re.compile(
    r"""
    ^((module|_orig_mod|_fsdp_wrapped_module|base_model\.model|pretrained_model)\.)+  # around the model
    | (_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.  # around a layer
    """,  # "module.model.layers.0._checkpoint_wrapped_module.mlp.up_proj.weight"
    re.VERBOSE,
)
_AROUND_DECODER = re.compile(r"^(model\.)?(language_model\.)?(model\.)?")  # "language_model.model.norm.weight"
_MIXTRAL_EXPERT = re.compile(r"(?<=\.experts\.)(?P<expert>\d+)\.(?P<matrix>w[123])\.")  # "mlp.experts.3.w1.weight"
_STORED_EXPERT = re.compile(r"(?<=\.experts\.)\d+\.(?P<matrix>\w+)\.weight$")  # "mlp.experts.3.up_proj.weight"
_NORM = re.compile(r"(q|k|query|key)_(layer)?norm")
_TRAINING_NOISE = ("router_jitter_noise", "resid_pdrop", "embd_pdrop")
_MIXTRAL_EXPERTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Architecture:
    """A config and its class. Tensors go by the names that the class gives them in memory, with experts apart."""

    def __init__(self, config: PreTrainedConfig, family: Family | None = None) -> None:
        self.config = config
        self.text = config.get_text_config()  # the language model's; for a text model, the same object
        self.task = task_of(config)
        model_type = type(self.text).model_type  # the instance's may be that of the vision-language model around it
        self.family = family or SOURCES.get(model_type) or TARGETS.get(model_type) or Family(model_type)
        if type(config) not in self.task.classes():
            raise NoTargetError(f"transformers has no {self.task.auto_class} for {config.model_type}")
        self.class_name: str = self.task.classes()[type(config)].__name__
        self.depth: int = self.text.num_hidden_layers
        self.head_dim = head_size(self.text)

    def build(self, attention: str = "eager") -> PreTrainedModel:
        """The modules, with a config of their own. The caller chooses where, and whether, their weights exist."""
        model = getattr(transformers, self.task.auto_class).from_config(
            copy.deepcopy(self.config),
            dtype=torch.float32,
            attn_implementation=attention,
            experts_implementation="eager",
            trust_remote_code=False,
        )
        return model.eval().requires_grad_(False)

    def untied(self) -> "Architecture":
        """The same model, with a head apart from its embedding."""
        config = copy.deepcopy(self.config)
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        return Architecture(config, self.family)

    def as_source_of(self, converted: "Architecture") -> "Architecture":
        """This source, translating as it did when `converted` was made of it, perhaps by an earlier release."""
        config = copy.deepcopy(self.config)
        for key in self.training_noise:  # earlier releases dropped it, and no comparison runs it
            setattr(config.get_text_config(), key, 0.0)
        keeps_its_class = isinstance(converted.text, type(self.text))
        return Architecture(config, None if keeps_its_class else FOLDED.get(type(self.text).model_type))

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The modules without any weights, to look things up in."""
        with torch.device("meta"):
            return self.build()

    # Where things lie. Each path ends in a dot, or is empty.

    @cached_property
    def decoder_path(self) -> str:
        return self._path(self.skeleton.get_decoder())

    def layer_path(self, layer: int) -> str:
        return f"{self.decoder_path}layers.{layer}."

    def attention_path(self, layer: int) -> str:
        return f"{self.layer_path(layer)}self_attn."

    def qk_tensor_names(self, layer: int) -> list[str]:
        """Every name that a tensor of this layer's q or k projection may have, in the order of a stored digest."""
        path = self.attention_path(layer)
        return [f"{path}{module}.{part}" for module in QK_PROJECTIONS for part in ("weight", "bias")]

    def layers_of(self, model: nn.Module) -> list[Any]:
        return list(model.get_submodule(f"{self.decoder_path}layers").children())

    @cached_property
    def embedding(self) -> str:
        return f"{self._path(self.skeleton.get_input_embeddings())}weight"

    @cached_property
    def head(self) -> str | None:
        """The matrix that gives next-token logits. A tied one is stored only as the embedding."""
        return f"{self._path(self.skeleton.get_output_embeddings())}weight" if self.task.readout == "tokens" else None

    def class_ending_in(self, ending: str) -> str:
        """The name of its sibling for another task."""
        return re.sub(r"(For[A-Z]\w+|Model)$", ending, self.class_name)

    def is_in_layers(self, name: str) -> bool:
        """Whether this tensor lies in one of the decoder's layers."""
        return name.startswith(f"{self.decoder_path}layers.")

    def is_outside_layers(self, name: str) -> bool:
        """Whether text needs this tensor, and it is small: all but the layers, the two large matrices and any tower."""
        head = (self.head or self.embedding).removesuffix("weight")
        if name.startswith((f"{self.decoder_path}layers.", self.embedding, head)):
            return False
        return not self.is_in_tower(name)

    def is_in_tower(self, name: str) -> bool:
        """Whether only images need this tensor or module."""
        return name.startswith(self._path(self.skeleton.base_model)) and not name.startswith(self.decoder_path)

    @staticmethod
    def norms_of(attention: nn.Module) -> list[Any]:
        """The norms of q and of k, if there are any."""
        norms = {name[0]: module for name, module in attention.named_children() if _NORM.fullmatch(name)}
        return [norms[side] for side in "qk" if side in norms]

    def _path(self, wanted: nn.Module) -> str:
        return next(f"{name}.".lstrip(".") for name, module in self.skeleton.named_modules() if module is wanted)

    # What it is.

    @property
    def is_vision_language(self) -> bool:
        return self.text is not self.config

    @property
    def is_target(self) -> bool:
        """Whether a conversion can give such a model."""
        return type(self.text).model_type in TARGETS and self.has_qk_norm

    @property
    def is_plain_decoder(self) -> bool:
        """Whether it is a stack of layers that each attend, which is all that measuring needs."""
        layers = getattr(self.skeleton.get_decoder(), "layers", ())
        ordinary = (hasattr(getattr(layer, "self_attn", None), "scaling") for layer in layers)
        return len(layers) == self.depth and all(ordinary) and self.skeleton._can_set_attn_implementation()

    @cached_property
    def has_qk_norm(self) -> bool:
        return bool(self.norms_of(self.layers_of(self.skeleton)[-1].self_attn))

    @property
    def has_qk_bias(self) -> bool:
        return getattr(getattr(self.layers_of(self.skeleton)[-1].self_attn, "q_proj", None), "bias", None) is not None

    @property
    def head_counts(self) -> tuple[int, int]:
        heads = self.text.num_attention_heads
        return heads, getattr(self.text, "num_key_value_heads", None) or heads

    @property
    def training_noise(self) -> list[str]:
        """The keys that turn on a dropout or a jitter which no class with QK-norm has."""
        return [key for key in _TRAINING_NOISE if getattr(self.text, key, 0)]

    @property
    def style(self) -> str:
        return getattr(self.text, "qk_norm_style", "qwen3")

    @property
    def sliding_window(self) -> int:
        """The window's length if any layer has one, or else 0."""
        fields = self.family.target(self.text) if self.family.target else self.text.to_dict()
        slides = fields.get("use_sliding_window") or SLIDING in (fields.get("layer_types") or ())
        return (fields.get("sliding_window") or 0) if slides else 0

    @property
    def longest_distance(self) -> int:
        """How many tokens the farthest-seeing layer attends to."""
        context = self.text.max_position_embeddings
        all_slide = self.sliding_window and set(getattr(self.text, "layer_types", None) or ()) <= {SLIDING}
        return min(self.sliding_window, context) if all_slide else context

    # Tensor names.

    def name_of(self, key: str) -> str:
        """The name of a stored tensor."""
        name = _TRAINERS_WRAPPERS.sub("", key)
        name = rename_source_key(name, self._renamings, [], self.skeleton.base_model_prefix, self._state_dict)[0]
        name = _MIXTRAL_EXPERT.sub(lambda found: f"{found['expert']}.{_MIXTRAL_EXPERTS[found['matrix']]}.", name)
        if self.is_vision_language:
            return name
        inner = _AROUND_DECODER.sub("", name)  # the decoder may have been saved from inside another class, or none
        if inner.partition(".")[0] in dict(self.skeleton.get_decoder().named_children()):
            return self.decoder_path + inner
        return inner if inner == self.head else name

    @cached_property
    def _state_dict(self) -> dict[str, torch.Tensor]:
        return self.skeleton.state_dict()

    @cached_property
    def _renamings(self) -> list[WeightRenaming]:
        return [x for x in get_model_conversion_mapping(self.skeleton) if isinstance(x, WeightRenaming)]

    def saved_name(self, name: str, stored: Mapping[str, str]) -> str:
        """What the output calls a tensor. `stored` has the source's keys by name, whose form is kept beside a tower."""
        if not self.is_vision_language:
            return name
        if not name.startswith(self.decoder_path):
            return _TRAINERS_WRAPPERS.sub("", stored[name])
        decoder = stored[f"{self.decoder_path}norm.weight"].removesuffix("norm.weight")
        return _TRAINERS_WRAPPERS.sub("", decoder) + name.removeprefix(self.decoder_path)

    def owns(self, name: str) -> bool:
        """Whether a tensor of this name lies inside the model, unlike a value head."""
        return name.partition(".")[0] in {"model", *dict(self.skeleton.named_children())}

    def derive(self, name: str) -> dict[str, TensorTransform]:
        """What the target makes of one of this source's tensors. Empty if it takes it as it is."""
        if not (name.startswith(self.decoder_path) and self.owns(name)):
            return {}
        text = copy.copy(self.text)
        text.architectures = [self.class_name]
        derived = self.family.derive(text, name.removeprefix(self.decoder_path))
        return {self.decoder_path + new: replace(how, source=name) for new, how in derived.items()}


def expert_parts(name: str, experts: int) -> list[list[str]]:
    """For a parameter that transformers fuses on load, each expert's stored tensors in order. Otherwise empty."""
    prefix, _, last = name.rpartition(".")
    if not prefix.endswith(".experts"):
        return []
    parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
    return [[f"{prefix}.{expert}.{part}.weight" for part in parts] for expert in range(experts)]


def fused_name(name: str) -> str:
    """The parameter that a stored tensor is loaded into."""
    return _STORED_EXPERT.sub(lambda found: "down_proj" if found["matrix"] == "down_proj" else "gate_up_proj", name)
