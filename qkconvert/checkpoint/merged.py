"""A base's tensors with a LoRA adapter merged in, each a few rows at a time as it is read."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import InputError
from ..families.architecture import Architecture
from ..files import RESTORE
from ..formats.pretrained import FLOATS
from ..lazy import BLOCK_ROWS, Lazy, Stored
from .adapter import Adapter
from .lora import MERGE_WITH_PEFT, SETTINGS_FILE, AdapterParts, LoraSettings
from .shapes import check_gathered, check_tensors, expected_shapes

# Sums are taken in float64, so that another machine rounds them alike: `verify` and `heal` compare them bit for bit.
_PIECE_ROWS = 256


def merged(base: Mapping[str, Stored], adapter: Adapter, architecture: Architecture) -> dict[str, Stored]:
    """The tensors that compute what peft's unmerged model does. A tied head may be parted from its embedding."""
    found = adapter.parts(architecture)
    usual = max(base.values(), key=lambda tensor: tensor.nbytes).dtype
    tensors = {}
    for name, start in _starts(base, adapter, architecture, found).items():
        if name in found or start is not base.get(name):
            merge = _Merge(start, found.get(name, AdapterParts()), adapter.settings, name == architecture.embedding)
            dtype = base[name].dtype if name in base else usual
            start = replace(start, dtype=dtype, load=merge.load, stream=None, blocks=merge.rows, is_unrounded=True)
        tensors[name] = start
    _check_adapter(adapter, architecture, found, tensors)
    with adapter.blaming_base():
        check_tensors(adapter.base.name, architecture, tensors)
    return tensors


def check_trained(base: Mapping[str, Stored], adapter: Adapter, architecture: Architecture) -> None:
    """Raises if the merge would be the base again, or would lose all that the low-rank matrices learned."""
    title, found = f"The adapter {adapter.location.name}", adapter.parts(architecture)
    low_rank = [parts for parts in found.values() if parts.up]
    if low_rank and not any(adapter.settings.scale(parts.module) for parts in low_rank):
        cause = f"{title} has a lora_alpha of 0, so its LoRA weights change nothing."
        raise InputError(cause, f"Set lora_alpha in {SETTINGS_FILE} to the value that it was trained with.")
    if not any(_changes(parts, base.get(name)) for name, parts in found.items()):
        cause = f"{title} changes nothing in its base: it is untrained, or was saved without its trained weights."
        raise InputError(cause, f"Save it again from the trained model, or pass the base, {adapter.base.name}.")


def _changes(parts: AdapterParts, base: Lazy | None) -> bool:
    if parts.up and all(factor.load().any() for factor in (parts.up, parts.down) if factor):
        return True
    return parts.whole is not None and (base is None or not parts.whole.equals(base.to(parts.whole.dtype)))


def _starts(
    base: Mapping[str, Stored], adapter: Adapter, architecture: Architecture, found: dict[str, AdapterParts]
) -> dict[str, Stored]:
    """Each tensor before any low-rank update. Another task's class drops the base's head."""
    starts = {name: tensor for name, tensor in base.items() if architecture.owns(name) or not adapter.class_ending}
    starts |= {name: parts.whole for name, parts in found.items() if parts.whole}
    embedding, head = architecture.embedding, architecture.head
    if not (head and architecture.config.tie_word_embeddings and embedding in base):
        return starts
    pair = {name: found.get(name, AdapterParts()) for name in (embedding, head)}
    if any(parts.entries for parts in pair.values()):  # then each of the tied pair has a start of its own
        shared = pair[embedding].frozen or pair[head].frozen
        if adapter.settings.ensure_weight_tying:
            shared = pair[embedding].copy or shared
        starts |= {name: shared or base[embedding] for name, parts in pair.items() if not parts.whole}
    return starts


@dataclass(frozen=True)
class _Merge:
    """One tensor, in fp32."""

    start: Lazy
    parts: AdapterParts
    settings: LoraSettings
    is_embedding: bool

    def load(self) -> Tensor:
        if self.parts.down:
            merged = torch.empty(self.start.shape)
            for rows, piece in zip(merged.split(_PIECE_ROWS), self._pieces(), strict=True):
                rows.copy_(piece)
            return merged
        if self.parts.up:  # LoRA's own bias
            return (self.start.load() + self._scale * self.parts.up.load().double()).float()
        return self.start.load().float()

    def rows(self) -> Iterator[Tensor]:
        if self.parts.down:
            pieces = self._pieces()
            while block := list(itertools.islice(pieces, BLOCK_ROWS // _PIECE_ROWS)):
                yield torch.cat(block)
        else:
            yield from self.load().split(BLOCK_ROWS) if self.parts.up else map(Tensor.float, self.start.rows())

    @property
    def _scale(self) -> float:
        return self.settings.scale(self.parts.module)

    def _pieces(self) -> Iterator[Tensor]:
        """The merged matrix, a few rows at a time. DoRA sets the length of each row, or of an embedding's columns."""
        sums, magnitude = self._sums(), self.parts.magnitude
        if magnitude and self.is_embedding:
            lengths = torch.stack([piece.square().sum(0) for piece in self._sums()]).sum(0).sqrt()
            factors = magnitude.load().double() / lengths
            sums = (piece * factors for piece in sums)
        elif magnitude:
            wanted = magnitude.load().double().split(_PIECE_ROWS)
            sums = (piece * (m / piece.norm(dim=1))[:, None] for piece, m in zip(sums, wanted, strict=True))
        return (piece.float() for piece in sums)

    def _sums(self) -> Iterator[Tensor]:
        assert self.parts.up and self.parts.down
        left, right = self.parts.up.load().double(), self.parts.down.load().double()
        if self.is_embedding:
            left, right = right.T.contiguous(), left.T.contiguous()
        pieces = (piece for block in self.start.rows() for piece in block.split(_PIECE_ROWS))
        for piece, rows in zip(pieces, left.split(_PIECE_ROWS), strict=True):
            yield piece.double().addmm(rows, right, alpha=self._scale)


def _check_adapter(
    adapter: Adapter, architecture: Architecture, found: dict[str, AdapterParts], entries: dict[str, Stored]
) -> None:
    """Raises unless every tensor of the adapter fits its place, and all that its settings promise are there."""
    title, stored = f"The adapter {adapter.location.name}", list(adapter.weights.tensors.values())
    if not stored:
        raise InputError(f"{title} holds no tensors.", "Save it again; under ZeRO-3 or FSDP, gather its weights first.")
    matrices: list[Stored] = []
    for parts in found.values():
        if parts.down:
            matrices += filter(None, (parts.down, parts.up))
    check_gathered(adapter.location.name, matrices, stored)
    expected = expected_shapes(architecture, entries)
    for name, parts in found.items():
        if name not in expected or name not in entries or any(e.dtype not in FLOATS.values() for e in parts.entries):
            cause = f"{title} holds {parts.entries[0].key}, which has no place in {adapter.base.name}."
            raise InputError(cause, f"Check that this is the base that it was trained on. If it is: {MERGE_WITH_PEFT}")
        _check_parts(adapter, parts, expected[name], is_embedding=name == architecture.embedding)
    for name in entries.keys() & expected.keys():
        if adapter.settings.saves_whole(name) and name not in found:
            raise InputError(f"{title} lacks {name}, which its modules_to_save lists.", RESTORE)
    for name in {architecture.embedding, architecture.head or ""} & entries.keys():
        if entries[name].shape != expected[name] and any(parts.whole for parts in found.values()):
            cause = f"{title} has a vocabulary of {expected[name][0]:,} tokens, but no {name} of that size."
            raise InputError(cause, "Save it again from the trained model, with save_embedding_layers=True.")


def _check_parts(adapter: Adapter, parts: AdapterParts, shape: tuple[int, ...], is_embedding: bool) -> None:
    title, rank = f"The adapter {adapter.location.name}", adapter.settings.rank(parts.module)
    wanted = {"whole": shape} if parts.whole else {}
    if len(shape) == 2 and (parts.down or parts.up or parts.magnitude):
        outputs, inputs = shape[::-1] if is_embedding else shape
        wanted |= {"down": (rank, inputs), "up": (outputs, rank)}
        wanted |= {"magnitude": (outputs,)} if adapter.settings.use_dora else {}
    elif len(shape) == 1 and parts.up:
        wanted["up"] = shape
    for role in ("whole", "down", "up", "magnitude"):
        entry = getattr(parts, role)
        if (entry is None) != (role not in wanted) or (parts.copy and parts.up):
            cause = f"{title} has other tensors for {parts.module} than its {SETTINGS_FILE} calls for."
            raise InputError(cause, RESTORE)
        if entry and entry.shape != wanted[role]:
            cause = f"{entry.key} of {adapter.location.name} has shape {list(entry.shape)}, not {list(wanted[role])}."
            raise InputError(
                cause, f"Check that {SETTINGS_FILE} has its rank, and names the base that it was trained on."
            )
