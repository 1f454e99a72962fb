"""The settings of a run's JSON that decide how ZeRO cuts its tensors."""

from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from ...errors import InputError
from ...files import read_json
from ...location import Location
from .partitions import Partitioning, Shapes

CONFIG_FILE = "ds_config.json"
_ALIGNMENT_BYTES = 16


def find_partitioning(location: Location, model: dict[str, Any], zero: dict[str, Any]) -> Partitioning:
    """`model` is a model_states file, and `zero` is ZeRO's own state in an optim_states file.

    A run that was given its JSON as a path saves only that path. Its settings are then told from what it saved.
    """
    config = model.get("ds_config")
    if not isinstance(config, dict) and CONFIG_FILE in location.sizes:
        config = read_json(location.fetch(CONFIG_FILE))
    stated = config.get("zero_optimization", {}) if isinstance(config, dict) else None
    ranks = model["dp_world_size"]
    if "fp32_flat_groups" in zero:
        return _stage_3(location, Partitioning(3, ranks), stated, model, zero)
    plain = Partitioning(2, ranks)
    if "zero_stage" not in zero:  # BF16_Optimizer, which takes neither of the settings below
        return plain
    is_aligned = any(map(any, zero.get("param_alignment_paddings", [])))
    if is_aligned or _is_on(stated or {}, "parameter_alignment"):
        first = next(iter(model["param_shapes"][0]))
        plain = replace(plain, alignment=_ALIGNMENT_BYTES // model["module"][first].dtype.itemsize)
    dealt = replace(plain, round_robin=True)
    if stated is not None:
        return dealt if _is_on(stated, "round_robin_gradients") else plain
    if ranks == 1:
        return plain
    fitting = [way for way in (plain, dealt) if _gives_model_order(way, model["param_shapes"], list(model["module"]))]
    if len(fitting) != 1:
        raise _unknown(location, "round_robin_gradients")
    return fitting[0]


def _stage_3(
    location: Location,
    default: Partitioning,
    stated: dict[str, Any] | None,
    model: dict[str, Any],
    zero: dict[str, Any],
) -> Partitioning:
    if stated is not None:
        size = stated.get("sub_group_size", "auto")
        return default if size == "auto" else replace(default, sub_group_size=int(float(size)))
    for group in zero["optimizer_state_dict"]["param_groups"]:
        saved = [model["param_shapes"][index] for index in group["params"]]
        if [flat.shapes for flat in default.cut(joined(saved))] != saved:
            raise _unknown(location, "sub_group_size")
    return default


def joined(sub_groups: list[Shapes]) -> Shapes:
    return {name: shape for shapes in sub_groups for name, shape in shapes.items()}


def _is_on(settings: dict[str, Any], key: str) -> bool:
    """As DeepSpeed reads a switch, which may be "true" or 1."""
    return settings.get(key, "auto") != "auto" and TypeAdapter(bool).validate_python(settings[key])


def _gives_model_order(way: Partitioning, groups: list[Shapes], names: list[str]) -> bool:
    return all(list(way.in_optimizer_order(group)) == [name for name in names if name in group] for group in groups)


def _unknown(location: Location, setting: str) -> InputError:
    cause = f"{location.name} doesn't tell DeepSpeed's {setting}, which decides how its partitions are cut."
    return InputError(cause, f"Copy the run's JSON into that folder as {CONFIG_FILE}.")
