"""A base's tensors with a LoRA adapter merged in, each a few rows at a time as it is read."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import InputError
from ..families.architecture import Architecture
from ..files import RESTORE
from .adapter import Adapter
from .lora import MERGE_WITH_PEFT, SETTINGS_FILE, Parts
from .shapes import check_gathered, check_tensors, expected_shapes
from .tensors import BLOCK_ROWS, Tensors
from .weights import FLOATS, Entry, Weights

# Sums are taken in float64, so that another machine rounds them alike: `verify` and `heal` compare them bit for bit.
_PIECE_ROWS = 256


class Merged(Tensors):
    """The tensors that compute what peft's unmerged model does. A tied head may be parted from its embedding."""

    entries: dict[str, Entry]

    def __init__(self, base: Weights, adapter: Adapter, architecture: Architecture) -> None:
        self._base, self._adapter, self._embedding = base, adapter, architecture.embedding
        self._parts = adapter.parts(architecture)
        # Where each tensor is read from, before any low-rank update. Another task's class drops the base's head.
        self._starts = {n: (base, n) for n in base.entries if architecture.owns(n) or not adapter.class_ending}
        self._starts |= {name: (adapter.weights, p.whole.key) for name, p in self._parts.items() if p.whole}
        if architecture.head and architecture.config.tie_word_embeddings and architecture.embedding in base:
            self._untie(base, architecture.embedding, architecture.head)
        usual = max(base.entries.values(), key=lambda entry: entry.nbytes).dtype
        self.entries = {
            name: replace(weights.entries[key], dtype=base.entries[name].dtype if name in base else usual)
            for name, (weights, key) in self._starts.items()
        }
        self.unrounded = {name for name, start in self._starts.items() if name in self._parts or start[0] is not base}
        _check_adapter(adapter, architecture, self._parts, self.entries)
        with adapter.blaming_base():
            check_tensors(base.location.name, architecture, self.entries)

    def read(self, name: str) -> Tensor:
        (weights, key), parts = self._starts[name], self._parts.get(name, Parts())
        if parts.down:
            merged = torch.empty(self.entries[name].shape)
            for rows, piece in zip(merged.split(_PIECE_ROWS), self._pieces(name), strict=True):
                rows.copy_(piece)
            return merged
        if parts.up:  # LoRA's own bias
            return (weights.read(key) + self._adapter.settings.scale(parts.module) * self._read(parts.up)).float()
        return weights.read(key).float() if name in self.unrounded else weights.read(key)

    def row_blocks(self, name: str) -> Iterator[Tensor]:
        weights, key = self._starts[name]
        if not self._parts.get(name, Parts()).down:
            yield from (block.float() if name in self.unrounded else block for block in weights.row_blocks(key))
            return
        pieces = self._pieces(name)
        while block := list(itertools.islice(pieces, BLOCK_ROWS // _PIECE_ROWS)):
            yield torch.cat(block)

    def check_trained(self) -> None:
        """Raises if the merge would be the base again, or would lose all that the low-rank matrices learned."""
        title, settings = f"The adapter {self._adapter.location.name}", self._adapter.settings
        low_rank = [parts for parts in self._parts.values() if parts.up]
        if low_rank and not any(settings.scale(parts.module) for parts in low_rank):
            cause = f"{title} has a lora_alpha of 0, so its LoRA weights change nothing."
            raise InputError(cause, f"Set lora_alpha in {SETTINGS_FILE} to the value that it was trained with.")
        if not any(map(self._is_changed, self._parts)):
            cause = f"{title} changes nothing in its base: it is untrained, or was saved without its trained weights."
            remedy = f"Save it again from the trained model, or pass the base, {self._adapter.base.name}."
            raise InputError(cause, remedy)

    def _is_changed(self, name: str) -> bool:
        parts = self._parts[name]
        if parts.up and all(self._read(factor).any() for factor in (parts.up, parts.down) if factor):
            return True
        if not parts.whole:
            return False
        if name not in self._base or self._base.entries[name].shape != parts.whole.shape:
            return True
        pairs = zip(self._adapter.weights.row_blocks(parts.whole.key), self._base.row_blocks(name), strict=True)
        return not all(torch.equal(saved, base.to(saved.dtype)) for saved, base in pairs)

    def _pieces(self, name: str) -> Iterator[Tensor]:
        """The merged matrix, a few rows at a time. DoRA sets the length of each row, or of an embedding's columns."""
        sums, magnitude = self._sums(name), self._parts[name].magnitude
        if magnitude and name == self._embedding:
            lengths = torch.stack([piece.square().sum(0) for piece in self._sums(name)]).sum(0).sqrt()
            factors = self._read(magnitude) / lengths
            sums = (piece * factors for piece in sums)
        elif magnitude:
            wanted = self._read(magnitude).split(_PIECE_ROWS)
            sums = (piece * (m / piece.norm(dim=1))[:, None] for piece, m in zip(sums, wanted, strict=True))
        return (piece.float() for piece in sums)

    def _sums(self, name: str) -> Iterator[Tensor]:
        (weights, key), parts = self._starts[name], self._parts[name]
        assert parts.up and parts.down
        left, right = self._read(parts.up), self._read(parts.down)
        if name == self._embedding:
            left, right = right.T.contiguous(), left.T.contiguous()
        pieces = (piece for block in weights.row_blocks(key) for piece in block.split(_PIECE_ROWS))
        for piece, rows in zip(pieces, left.split(_PIECE_ROWS), strict=True):
            yield piece.double().addmm(rows, right, alpha=self._adapter.settings.scale(parts.module))

    def _read(self, entry: Entry) -> Tensor:
        return self._adapter.weights.read(entry.key).double()

    def _untie(self, base: Weights, embedding: str, head: str) -> None:
        """Give each of a tied pair its own start, if the adapter touches either."""
        pair = {name: self._parts.get(name, Parts()) for name in (embedding, head)}
        if not any(parts.entries for parts in pair.values()):
            return
        shared = pair[embedding].frozen or pair[head].frozen
        if self._adapter.settings.ensure_weight_tying:
            shared = pair[embedding].copy or shared
        for name, parts in pair.items():
            if not parts.whole:
                self._starts[name] = (self._adapter.weights, shared.key) if shared else (base, embedding)


def _check_adapter(
    adapter: Adapter, architecture: Architecture, found: dict[str, Parts], entries: dict[str, Entry]
) -> None:
    """Raises unless every tensor of the adapter fits its place, and all that its settings promise are there."""
    title, stored = f"The adapter {adapter.location.name}", list(adapter.weights.entries.values())
    if not stored:
        raise InputError(f"{title} holds no tensors.", "Save it again; under ZeRO-3 or FSDP, gather its weights first.")
    matrices: list[Entry] = []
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


def _check_parts(adapter: Adapter, parts: Parts, shape: tuple[int, ...], is_embedding: bool) -> None:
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
