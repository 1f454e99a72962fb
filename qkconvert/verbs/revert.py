"""Write a converted model again in its source's architecture, without the norms."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from ..checkpoint.checkpoint import Checkpoint, Name, open_checkpoint
from ..checkpoint.config import resolve
from ..checkpoint.tokenizer import load_tokenizer
from ..checkpoint.translation import translated
from ..data.images import selector_for
from ..data.selection import Corpus
from ..devices import choose_device, plain_torch
from ..engine.model import Model
from ..engine.reverting import Reverting
from ..errors import InputError
from ..families.architecture import Architecture
from ..families.family import NoTargetError, RawConfig
from ..families.names import is_bias_of
from ..families.reverting import can_have_biases, implied_source, reverted_fields, stored_name
from ..families.source_note import noted_source
from ..families.stops import gguf_stop
from ..lazy import Tensors
from ..location import watching
from ..options import DataDtype, MaxKl, TextOptions
from ..output.job_record import JobRecord
from ..output.preflight import conversion_scratch, layer_memory, make_plan
from ..output.reversion import write_reverted_files
from ..output.sentencepiece_file import SENTENCEPIECE_FILE, rebuild_sentencepiece
from ..output.staging import Stage
from ..output.tokenizer import copy_tokenizer
from ..output.writer import fetch_auxiliary_files, write_weights
from ..progress import say
from ..results.plan import Plan
from ..results.reversion import Reversion
from .job import Job, run_job

_GIVE_LIKE = "Give --like the model that it was converted from."


def revert(
    model: Name,
    out: Name,
    *,
    like: Name | None = None,
    data: Name | None = None,
    data_dtype: DataDtype | None = None,
    tokens: int | None = None,
    seq_len: int | None = None,
    max_kl: MaxKl = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    tokenizer: Name | None = None,
    config: Name | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Reversion | Plan:
    """Write `model`, a converted model or an adapter on one, to the folder `out` in its source's architecture.

    The arguments are the command's flags. Returns the self-check. The output is kept even if its `passed` is false.
    A dry run returns the plan and writes nothing. Bad input raises `InputError`.
    """
    options = TextOptions.checked(data=data, data_dtype=data_dtype, tokens=tokens, seq_len=seq_len, max_kl=max_kl)
    device = choose_device(device)
    with plain_torch(device), watching(model):
        normed = open_checkpoint(
            model, "either", revision=revision, tokenizer=tokenizer, config=config, trust_remote_code=trust_remote_code
        )
        if not normed.architecture.is_target:
            raise InputError(f"{normed.name} has no QK-norm to remove.", "Pass a model that qkconvert converted.")
        source = None if like is None else _open_like(like, normed)
        job = _Reverting(normed.for_dry_run() if dry_run else normed, source, options, device)
        result = run_job(job, out, overwrite=overwrite, dry_run=dry_run)
    if isinstance(result, Reversion):
        say(f"Wrote {out}. It is a {result.class_name} again, and runs wherever its source does.")
    return result


def _open_like(like: Name, normed: Checkpoint) -> Checkpoint:
    """Only its config and its q and k weights are needed, so it may lack a tokenizer."""
    borrowed = normed.tokenizer_location
    source = open_checkpoint(like, "either", tokenizer=borrowed.folder, trust_remote_code=normed.trust_remote_code)
    if source.architecture.has_qk_norm:
        raise InputError(f"--like {source.name} has QK-norm itself.", _GIVE_LIKE)
    if _attention_shape(source.architecture) != _attention_shape(normed.architecture):
        raise InputError(f"The attention of --like {source.name} has another shape than {normed.name}'s.", _GIVE_LIKE)
    return source.as_source_of(normed)


def _attention_shape(architecture: Architecture) -> tuple[object, ...]:
    sizes = architecture.depth, architecture.text.hidden_size, architecture.head_counts, architecture.head_dim
    return *sizes, architecture.is_vision_language


@dataclass
class _Reverting(Job[Reversion]):
    normed: Checkpoint
    like: Checkpoint | None
    options: TextOptions
    device: torch.device

    @property
    def inputs(self) -> list[Path | str | None]:
        return [*self.normed.folders, *(self.like.folders if self.like else ()), self.options.data]

    @cached_property
    def corpus(self) -> Corpus:
        return selector_for(self.normed, self.options).for_fit()

    def plan(self, out: Path) -> Plan:
        normed, corpus = self.normed, self.corpus
        plan = make_plan(
            normed,
            self._fields(adds_biases=False),
            corpus,
            out,
            self.device,
            memory_bytes=layer_memory(normed, corpus, self.device),
            scratch_bytes=conversion_scratch(normed, corpus),
            warnings=normed.warnings + corpus.warnings,
        )
        return plan.model_copy(update={"runtime_problems": {}})  # they are the source's own

    def begin(self, plan: Plan) -> None:
        say(f"Reverting {plan.source} on {self.device}, with {plan.text.tokens:,} calibration tokens.")
        self.normed, self.like = self.normed.downloaded(), self.like and self.like.downloaded()
        fetch_auxiliary_files(self.normed)

    def record(self) -> JobRecord:
        normed, options = self.normed, self.options.model_dump(exclude_defaults=True, exclude={"max_kl"})
        return JobRecord(
            heals=False,
            models={
                "normed model": [normed.file_stamps(), normed.describe().digest, normed.raw_config],
                "source's config": self._source_config,
                "model given to --like": self.like and self.like.describe().digest,
            },
            asked={"options": options},
            resolved={"options": options, "text": self.corpus.used().digest},
        )

    def write(self, stage: Stage, plan: Plan) -> Reversion:
        normed, like = self.normed, self.like
        adds_biases = self._must_add_biases()
        fields = self._fields(adds_biases)
        source = resolve(fields).as_source_of(normed.architecture)
        tokenizer = normed.tokenizer_location, normed.tokenizer
        copy_tokenizer(*tokenizer, stage.files, source.config, normed.trust_remote_code, is_reverted=True)
        fields |= self._restore_sentencepiece_file(stage.files / SENTENCEPIECE_FILE)

        model = Model(normed.architecture, normed.tensors, self.device)
        like_tensors = translated(like.tensors, like.architecture) if like else None
        reverted = Reverting(model, source, self.corpus, like_tensors, stage.state).run()
        keeps_output_bias = bool(_biases_of(reverted.tensors, source, "o_proj"))
        reversion = Reversion(
            reverted_from=normed.describe(),
            class_name=source.class_name,
            like=like.name if like else None,
            fidelity=reverted.fidelity,
            layers=reverted.layers,
            max_kl=self.options.limit(reverted.fidelity.measure.limit),
            adds_biases=adds_biases,
            drops_output_bias=not keeps_output_bias and self._has_trained_bias("o_proj"),
            options=self.options,
            calibration=self.corpus.used(),
            warnings=plan.warnings,
        )
        write_weights(stage.files, normed, reverted.tensors, partial(stored_name, source))
        if like:
            like.check_unchanged()
        write_reverted_files(stage.files, normed, fields, reversion)
        return reversion

    def _fields(self, adds_biases: bool) -> RawConfig:
        """The output's config."""
        try:
            return reverted_fields(self.normed.architecture, self._source_config, adds_biases)
        except NoTargetError as error:
            remedy = f"Undo any change of that kind in its config.json. {_GIVE_LIKE}"
            raise InputError(f"{self.normed.name} can't be reverted: {error}.", remedy) from None

    @cached_property
    def _source_config(self) -> RawConfig:
        """From the note in the converted config. Earlier releases left none, so next from --like or the record."""
        normed = self.normed
        if noted := noted_source(normed.raw_config):
            resolve(noted, f"the source that is noted in {normed.name}")  # which checks it
            return noted
        if self.like:
            return self.like.raw_config
        record = replace(normed, adapter=None).record()  # for an adapter, its base's
        if implied := record and implied_source(normed.architecture, record.source.model_type):
            return implied
        raise InputError(f"The files of {normed.name} don't say what its source's config was.", _GIVE_LIKE)

    def _restore_sentencepiece_file(self, path: Path) -> RawConfig:
        """Without it, llama.cpp splits text wrongly. Returns the key that stops its export, if there is no way."""
        tokenizer = self.normed.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if path.exists() or not (backend and getattr(backend.model, "byte_fallback", False)):
            return {}
        if content := self._sentencepiece_file_of_like() or rebuild_sentencepiece(tokenizer):
            path.write_bytes(content)
            return {}
        return gguf_stop(f"has no {SENTENCEPIECE_FILE}", "Give `qkconvert revert` --like a model that has that file")

    def _sentencepiece_file_of_like(self) -> bytes | None:
        normed, like = self.normed, self.like
        if not like or SENTENCEPIECE_FILE not in like.location.sizes:
            return None
        vocabulary = load_tokenizer(like.location, like.config, normed.trust_remote_code).get_vocab()
        is_the_same = vocabulary.items() <= normed.tokenizer.get_vocab().items()
        return like.location.fetch(SENTENCEPIECE_FILE).read_bytes() if is_the_same else None

    def _must_add_biases(self) -> bool:
        """Whether to keep biases that the conversion added. Merges need the source's tensors, so --like keeps fewer."""
        source = resolve(self._source_config)
        if source.has_qk_bias or not can_have_biases(source):
            return False
        return self._has_trained_bias("o_proj") or (self.like is None and self._has_trained_bias("v_proj"))

    def _has_trained_bias(self, projection: str) -> bool:
        """An added bias of v or of the output starts as zeros."""
        tensors = self.normed.tensors
        return any(tensors[name].load().any() for name in _biases_of(tensors, self.normed.architecture, projection))


def _biases_of(tensors: Tensors, architecture: Architecture, projection: str) -> list[str]:
    return [name for name in tensors if architecture.is_in_layers(name) and is_bias_of(name, projection)]
