"""How far apart any two models with one vocabulary are, and what differs between them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ..checkpoint.checkpoint import Checkpoint
from ..data.windows import Window
from ..errors import InputError
from ..results.record import Fidelity
from .comparison import changed_token_ids
from .model import Model
from .readout import Scores, score
from .selfcheck import fidelity_of
from .walk import Walk

_BOOKKEEPING = {"_name_or_path", "transformers_version", "architectures", "use_cache", "id2label", "label2id"}


def check_comparable(one: Checkpoint, other: Checkpoint) -> None:
    """Tokens that only one of them has, such as a new pad token, are no obstacle."""
    if one.architecture.task.readout != other.architecture.task.readout:
        kinds = f"{one.architecture.class_name} and {other.architecture.class_name}"
        raise InputError(f"{kinds} return different kinds of result.", "Compare two models of one kind.")
    smaller, larger = sorted((one.tokenizer.get_vocab(), other.tokenizer.get_vocab()), key=len)
    added = one.tokenizer.get_added_vocab().keys() | other.tokenizer.get_added_vocab().keys()
    for token, index in smaller.items():
        if larger.get(token) != index and token not in added:
            cause = f"{one.name} and {other.name} don't share a vocabulary: they differ in the token {token!r}."
            raise InputError(cause, "Compare two models that have the same tokenizer.")


def distance(
    one: Checkpoint, other: Checkpoint, windows: Sequence[Window], scratch: Path, device: torch.device
) -> tuple[Fidelity, list[Scores]]:
    """Each model takes its own walk, since they may differ in depth."""
    shared = min(checkpoint.architecture.text.vocab_size for checkpoint in (one, other))
    windows = [w if w.ids.max() < shared else Window(w.ids[w.ids < shared], w.kind) for w in windows]
    ends = []
    for name, checkpoint in (("first", one), ("second", other)):
        walk = Walk(f"Running the {name} model", Model(checkpoint.architecture, checkpoint.tensors, device), scratch)
        ends.append(walk.add_activations(name, windows))
        walk.run(ends[-1].advance)
    with torch.no_grad():
        scores = score(ends[0], ends[1])
    return fidelity_of(scores, scores, one.architecture.task.readout), [s for s in scores if s.is_plain_text]


def different_settings(one: Checkpoint, other: Checkpoint) -> list[str]:
    """Among the config keys that both classes have."""
    first, second = one.architecture.text.to_dict(), other.architecture.text.to_dict()
    keys = [key for key in first if key in second and key not in _BOOKKEEPING and first[key] != second[key]]
    return list(dict.fromkeys(keys + changed_token_ids(one, other)))


def different_tensors(one: Checkpoint, other: Checkpoint) -> Iterator[str]:
    """Those whose values differ, or that only one of the two has."""
    first, second = one.tensors, other.tensors
    for name in dict.fromkeys([*first, *second]):
        if name not in first or name not in second or not first[name].equals(second[name]):
            yield name
