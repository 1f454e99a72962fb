"""What is said of a reverted model, in the terminal and on its card, and the files that go with its weights."""

from pathlib import Path

import yaml

from ..checkpoint.checkpoint import Checkpoint
from ..families.family import RawConfig
from ..files import write_json
from ..results.record import RECORD_FILE, short
from ..results.reversion import Reversion
from .card import front_matter_of, inert, markdown_table
from .tables import Rows, distance_rows
from .writer import copy_auxiliary_files, write_config


def reversion_rows(reversion: Reversion) -> Rows:
    return distance_rows(reversion.fidelity, "normed model") + reversion_notes(reversion)


def reversion_notes(reversion: Reversion) -> Rows:
    peak = short(max(layer.peak_logit for layer in reversion.layers))
    rows = [("Peak logit", f"{peak} on that text, and no longer bounded")]
    if reversion.cosine is not None:
        rows.append(("Coordinates", f"those of --like; q and k have a cosine of {reversion.cosine:.3f} to its own"))
    if reversion.adds_biases:
        rows.append(("Biases", "kept, since they have trained: attention_bias is true, unlike the source's"))
    if reversion.drops_output_bias:
        rows.append(("Output bias", f"dropped, since {reversion.class_name} has none; the figures above include that"))
    return rows


def write_reverted_files(folder: Path, origin: Checkpoint, fields: RawConfig, reversion: Reversion) -> None:
    """All but the weights and the tokenizer. The config comes last: without it, the folder can't be loaded."""
    reversion = reversion.shareable()
    copy_auxiliary_files(folder, origin)
    (folder / "README.md").write_text(_card(reversion, origin), encoding="utf-8")
    write_json(folder / RECORD_FILE, reversion.model_dump(mode="json"))
    write_config(folder, origin, fields)


def _card(reversion: Reversion, origin: Checkpoint) -> str:
    name = inert(reversion.reverted_from.name)
    metadata = front_matter_of(reversion.reverted_from, origin) | {"tags": ["qkconvert"]}
    if reversion.like:
        merging = f"Its q and k are in the coordinates of {inert(reversion.like)}, whose adapters and merges apply."
    else:
        merging = (
            "Its q and k are not in the source's coordinates, so the source's adapters and merges would load and be "
            "wrong. For those, revert with `--like SOURCE`."
        )
    cautions = [
        "**Its attention logits are no longer bounded.** To continue training, use the model that has the norms.",
        merging,
        *map(inert, reversion.warnings),
    ]
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {name} without QK-norm",
        *(f"> **This model failed its self-check.** {inert(failure)}" for failure in reversion.failures()),
        f"This is {name}, with its QK-norm folded into its weights by `qkconvert revert`. It is a stock "
        f"`{reversion.class_name}` again, and runs wherever its source does. The source's licence still applies.",
        "## Self-check",
        markdown_table(("Measure", "Result"), reversion_rows(reversion)),
        "## Take care",
        "\n".join(f"- {caution}" for caution in cautions),
    ]
    return "\n\n".join(sections) + "\n"
