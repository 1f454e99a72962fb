"""Make a restart load all of its checkpoint, even in a script that still builds the source model."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from ..checkpoint.config import resolve
from ..checkpoint.inventory import Inventory
from ..checkpoint.weights import stored_weights
from ..engine.model import Model
from ..errors import InputError
from ..families.architecture import Architecture
from ..families.family import NoTargetError, RawConfig
from ..families.stops import GGUF_KEY, VLLM_KEY
from ..families.translation import converted_fields
from ..files import read_json
from ..formats.parts import SHARDED_OPTIMIZER
from ..live.checks import check_patchable
from ..live.internals import building_whole_models, whole_shape
from ..live.kernels import stock_classes
from ..live.optimizers import LiveOptimizer
from ..live.swapping import turning_into
from ..location import locate
from ..progress import say
from ..resume.groups import training_of
from ..resume.param_mapping import ParamMapping
from .parts import is_first_process, is_true_anywhere, qk_norms
from .traps import norms_would_be_dropped

_NOTES = ("qk_norm_ballast", "qk_norm_cooling", GGUF_KEY, VLLM_KEY)


@stock_classes()
@building_whole_models()
def follow_rescue(trainer: Any, checkpoint: Path) -> None:
    """If the checkpoint is a converted model's, make the Trainer's model that one. Call this before it is wrapped."""
    if not (checkpoint / "config.json").is_file():
        return
    saved = read_json(checkpoint / "config.json")
    notes = {key: saved[key] for key in _NOTES if key in saved}
    if "qk_norm_ballast" not in notes:
        return
    if qk_norms(trainer.model):
        trainer.model.config.update(notes)  # a later rescue may have changed them
        return

    try:
        source = check_patchable(trainer.model, may_have_norms=False, needs_weights=not trainer.is_deepspeed_enabled)
        target = _target(source, saved, notes)
        _convert_and_reload(trainer, source, target, checkpoint)
    except (InputError, NoTargetError) as error:
        raise norms_would_be_dropped(checkpoint) from error
    _rename_wrapped_layers(trainer, source, target)
    if is_first_process():
        say(f"{checkpoint} has QK-norm, so the run goes on as {target.class_name}, with all of those weights.")


def load_skipped_optimizer(trainer: Any, checkpoint: Path) -> None:
    """From FSDP's sharded state, accelerate may load only the entries that an optimizer has. A new one has none."""
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if not (trainer.is_fsdp_enabled and (checkpoint / SHARDED_OPTIMIZER).is_dir()):
        return
    if not is_true_anywhere(bool(optimizer.state), trainer.args.device):
        saved = {"optimizer": get_optimizer_state_dict(trainer.model, optimizer)}
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)  # a parameter that had no gradient has no state
        dcp.load(saved, checkpoint_id=checkpoint / SHARDED_OPTIMIZER, planner=planner)
        set_optimizer_state_dict(trainer.model, optimizer, saved["optimizer"])


def _target(source: Architecture, saved: RawConfig, notes: RawConfig) -> Architecture:
    """The script's own config, translated as the checkpoint's was. So its settings count, as on any other restart."""
    stored = resolve(saved)
    fields = converted_fields(source, source.config.to_diff_dict(), stored.style, stored.has_qk_bias)
    target = resolve(fields | notes)
    if _shapes(target.skeleton) != _shapes(stored.skeleton):
        raise InputError("The checkpoint is not a conversion of this model.")
    return target


def _convert_and_reload(trainer: Any, source: Architecture, target: Architecture, checkpoint: Path) -> None:
    model = trainer.model
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    regroup = None
    if trainer.optimizer is not None:  # the script has built its own
        regroup = LiveOptimizer(trainer.optimizer, model).prepare_groups(source, target)

    with turning_into(model, target, _placeholders(model, target)):
        if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):  # these load only once they have wrapped
            _load(model, target, checkpoint)

    mapping = ParamMapping(source, target)
    for name in mapping.new:  # as the rescue decided, or the saved groups wouldn't load
        model.get_parameter(name).requires_grad_(training_of(name, trained, mapping).is_trained)
    if regroup:
        regroup(model)


def _placeholders(model: nn.Module, target: Architecture) -> dict[str, Tensor]:
    """Zeros for the parameters that the model lacks."""
    own = _shapes(model)
    return {name: torch.zeros(shape) for name, shape in _shapes(target.skeleton).items() if name not in own}


@torch.no_grad()
def _load(model: nn.Module, target: Architecture, checkpoint: Path) -> None:
    """The Trainer has read the checkpoint already, but kept only what the source's class has a place for."""
    stored = Model(target, stored_weights(Inventory(locate(checkpoint)), target.name_of).tensors, torch.device("cpu"))
    for name, parameter in model.named_parameters():
        parameter.copy_(stored.read(name, parameter.shape))


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: whole_shape(parameter) for name, parameter in model.named_parameters()}


def _rename_wrapped_layers(trainer: Any, source: Architecture, target: Architecture) -> None:
    """FSDP may have been told the source's layer by name."""
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if plugin and plugin.transformer_cls_names_to_wrap:
        old, new = (type(each.layers_of(each.skeleton)[0]).__name__ for each in (source, target))
        names = plugin.transformer_cls_names_to_wrap
        plugin.transformer_cls_names_to_wrap = [new if name == old else name for name in names]
