"""The model card."""

import re
from pathlib import Path
from typing import Any

import yaml

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.export_features import export_features_of
from ..families.runtimes import keeps_its_chat_format, runtime_problems, verdict
from ..location import Location, is_repo_id
from ..progress import printable
from ..results.privacy import is_path, without_paths
from ..results.record import RECORD_FILE, Report, Source, shareable
from .tables import Rows, fidelity_rows

_INHERITED = ("license", "license_name", "license_link", "language", "base_model")
_FRONT_MATTER_BYTES = 2**18
_MARKUP = re.compile(
    r"""
      [\\`*\[\]|~$\#]
    | (?<![^\W_])_ | _(?![^\W_])    # an underscore at a word's edge, as in _this_, but not the one in q_proj
    """,
    re.VERBOSE,
)


def write_card(folder: Path, report: Report, origin: Checkpoint, config: dict[str, Any]) -> None:
    """Write README.md. `origin` is the model that this one was made from, and `config` this one's config."""
    report = shareable(report)
    name = inert(report.source.name)
    style = config.get("qk_norm_style", "qwen3")
    healed = " and healed with LoRA" if report.healing else ""
    runtimes = runtime_problems(config, export_features_of(origin))
    sections = [
        f"---\n{yaml.safe_dump(front_matter_of(report.source, origin), sort_keys=False)}---",
        f"# {name} with QK-norm",
        *(f"> **This model failed its self-check.** {inert(failure)}" for failure in report.failures()),
        f"This is {name}, with a norm on its attention queries and keys (style `{style}`), added by qkconvert{healed}. "
        f"The source's licence still applies. `{RECORD_FILE}` has the options and each layer's figures.",
        *_how_to_load(report, origin.architecture.task.auto_class, config),
        "## Self-check",
        markdown_table(("Measure", "Result"), fidelity_rows(report)),
        "## Runtimes",
        markdown_table(("Runtime", "Verdict"), [(name, verdict(name, found)) for name, found in runtimes.items()]),
        "## Take care",
        "\n".join(f"- {caution}" for caution in _cautions(report, config, origin.stores_output_bias)),
    ]
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def front_matter_of(source: Source, origin: Checkpoint) -> dict[str, Any]:
    """The front matter of the card of a model that was made from `origin`."""
    metadata = _inherited_metadata(origin)
    if source.revision:
        metadata["base_model"] = source.name
    if not _is_hub_id(metadata.get("base_model")):  # a trainer writes a local path there
        metadata.pop("base_model", None)
    pipeline = origin.architecture.task.pipeline
    metadata |= {"library_name": "transformers", "pipeline_tag": pipeline, "tags": ["qk-norm", "qkconvert"]}
    return without_paths(metadata, paths=[])


def _how_to_load(report: Report, auto_class: str, config: dict[str, Any]) -> list[str]:
    trust = ", trust_remote_code=True" if "auto_map" in config else ""
    code = f"from transformers import {auto_class}\n\n"
    code += f'model = {auto_class}.from_pretrained("path/to/this/folder"{trust})'
    old, new = report.source.class_name, config["architectures"][0]
    if old == new:  # it had its norms already, and was only cooled
        advice = f"**Its class is `{new}`.** Don't load it as a class without QK-norm"
    else:
        advice = f"**Its class has changed from `{old}` to `{new}`.** Don't load it as `{old}`"
    harm = "that drops the norms with only a warning, and wrecks the model"
    return [f"{advice}: {harm}. `{auto_class}` picks the right class:", f"```python\n{code}\n```"]


def _cautions(report: Report, config: dict[str, Any], stores_output_bias: bool) -> list[str]:
    cautions = [
        "A LoRA adapter trained on the source loads on this model and is wrong, because q and k have changed. "
        "Convert the adapter instead, which merges it into the source first.",
        "To average or merge this model with another of the same base, convert that one with "
        "`qkconvert OTHER --out DIR --like THIS_FOLDER`, or merge the sources first. Two separate conversions choose "
        "different channels and scales, so their average is worse than either.",
    ]
    if not keeps_its_chat_format(report.source.model_type):
        cautions.append(
            "A server that picks its chat format or tool parser from the architecture will pick another model's. "
            f"Tell it to use the source's ({inert(report.source.model_type)})."
        )
    if config.get("text_config", config).get("attention_bias") and not stores_output_bias:
        cautions.append(
            "transformers reports `o_proj.bias` as missing and fills it with zeros, which is correct. A full fine-tune "
            "would train it, and vLLM drops it. `qkconvert.LogitWatch` holds it at zero; or freeze it in a new run: "
            "`for layer in model.get_decoder().layers: layer.self_attn.o_proj.bias.requires_grad_(False)`."
        )
    return cautions + [inert(warning) for warning in report.warnings]


def _inherited_metadata(origin: Checkpoint) -> dict[str, Any]:
    metadata = _front_matter(origin.location)
    if not origin.adapter:
        return metadata
    # The base's licence binds the merge, whatever the adapter's card says.
    own = {key: value for key, value in _front_matter(origin.given).items() if key.split("_")[0] not in metadata}
    return own | metadata | ({"base_model": origin.location.repo} if origin.location.repo else {})


def _front_matter(location: Location) -> dict[str, Any]:
    if "README.md" not in location.sizes:
        return {}
    with location.fetch("README.md").open("rb") as file:
        start = file.read(_FRONT_MATTER_BYTES).decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    found = re.match(r"\s*---[ \t]*\n(.*?)\n---", start, re.DOTALL)
    try:
        metadata = yaml.load(found[1], yaml.BaseLoader) if found else None  # as text: Norwegian's `no` is no boolean
    except (yaml.YAMLError, RecursionError):
        return {}
    return {key: metadata[key] for key in _INHERITED if isinstance(metadata, dict) and _is_flat(metadata.get(key))}


def _is_hub_id(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return all(isinstance(name, str) and is_repo_id(name) and not is_path(name) for name in names)


def _is_flat(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value))


def markdown_table(header: tuple[str, str], rows: Rows) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in [header, ("---", "---"), *rows])


def inert(text: str) -> str:
    """Foreign text, made inert as Markdown and HTML."""
    escaped = _MARKUP.sub(r"\\\g<0>", " ".join(printable(text).split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
