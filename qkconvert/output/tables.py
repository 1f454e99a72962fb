"""Results as rows of plain text, for the terminal and the model card."""

import re
from collections import Counter
from pathlib import PurePath

from ..families.runtimes import verdict, where_it_runs
from ..results.diagnosis import Diagnosis, LogEntry
from ..results.inspection import Inspection
from ..results.plan import Plan, PlannedHealing
from ..results.record import AddedBias, Checked, Cooling, Fidelity, LayerCooling, Report, short
from ..results.resumption import Resumption
from ..results.verification import Verification

Rows = list[tuple[str, str]]
_LAYERS_NAMED = 8  # the record has them all


def gigabytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def duration(seconds: float) -> str:
    if seconds < 90:
        return "under a minute" if seconds < 45 else "about a minute"
    minutes = seconds / 60
    return f"about {minutes:.0f} minutes" if minutes < 90 else f"about {minutes / 60:.1f} hours"


def plan_rows(plan: Plan) -> Rows:
    text = plan.text
    origin = "built-in text" if text.rows is None else f"{text.rows:,} rows"
    origin += f" of {text.files}" if text.files else ""
    free = f"{gigabytes(plan.memory_free_bytes)} free on {plan.device}"
    return [
        ("Input", f"{plan.source} ({plan.layers} layers, {plan.dtype})"),
        *(choice_rows(plan.diagnosis, None)[:1] if plan.diagnosis else []),
        *resume_rows(plan.resume),
        ("Output", f"{plan.out} ({plan.architecture})"),
        *([("Runtimes", where_it_runs(plan.runtime_problems))] if plan.runtime_problems else []),
        ("Text", f"{text.tokens:,} tokens in {text.windows:,} windows, from {origin}; digest {text.digest}"),
        ("Sample", repr(plan.sample)),
        *(_healing_rows(plan.healing) if plan.healing else []),
        *([("Time", f"{duration(plan.seconds)} to convert")] if plan.seconds else []),
        *([("Download", gigabytes(plan.download_bytes))] if plan.download_bytes else []),
        ("Disk", f"{gigabytes(plan.disk_bytes)} of {gigabytes(plan.disk_free_bytes)} free"),
        ("Memory", f"about {gigabytes(plan.memory_bytes)} of {free}"),
    ]


def runtime_rows(plan: Plan) -> Rows:
    return [(runtime, verdict(runtime, problems)) for runtime, problems in plan.runtime_problems.items()]


def summary_rows(result: Checked) -> Rows:
    """What a newcomer needs of `fidelity_rows`."""
    is_cooled = bool(result.cooling and result.cooling.layers)
    rows = [sameness_row(result.fidelity, "cooled source" if is_cooled else "source")]
    if result.layers:
        peak = short(max(layer.source_peak for layer in result.layers))
        rows.append(
            ("Logits", f"none can pass {short(result.ceiling)} with today's gains; on this text they reach {peak}")
        )
    if result.cooling and is_cooled:
        rows += _cooling_rows(result.cooling)[1:]
    if isinstance(result, Report) and result.added_bias:
        rows.append(_bias_row(result.added_bias, result.fidelity.measure.unit))
    if isinstance(result, Report) and result.healing:
        rows.append(("Healing", f"took KL from {result.healing[-1].kl_before:.4f} to {result.fidelity.error:.4f}"))
    return rows


def sameness_row(fidelity: Fidelity, source: str) -> tuple[str, str]:
    if fidelity.kl is None:
        return distance_rows(fidelity, source)[0]
    same = f"the same top token as the {source} {fidelity.top1:.1%} of the time"
    worst = (
        f" ({max(fidelity.by_text, key=fidelity.by_text.__getitem__)} was worst)" if len(fidelity.by_text) > 1 else ""
    )
    return "Outputs", f"{same}; KL {fidelity.kl:.4f}{worst}, where 0 is identical"


def choice_rows(diagnosis: Diagnosis, learning_rate: float | None) -> Rows:
    """Which checkpoint a rescue takes, and at what rate it goes on."""
    if diagnosis.has_lasting_trouble:
        is_best = diagnosis.step == diagnosis.sound_step
        reason = ", the last before the damage" if is_best else ", already damaged" if diagnosis.is_damaged else ""
    else:
        reason = ", as nothing is damaged yet" if not diagnosis.steps_given_up else ""
    rows = [
        (
            "Checkpoint",
            f"{PurePath(diagnosis.checkpoint).name}{reason}; {_count(diagnosis.steps_given_up, 'step')} given up",
        )
    ]
    if learning_rate:
        rows.append(("Learning rate", f"its schedule now tops out at {learning_rate:g}"))
    elif rate := diagnosis.advised_rate:
        rows.append(
            ("Learning rate", f"unchanged, though the loss last fell at {rate:g}. --learning-rate auto resumes at that")
        )
    return rows


def history_rows(inspection: Inspection) -> list[list[str]]:
    """A header, and a row for each checkpoint. Columns that no checkpoint fills are left out."""
    rows = [["checkpoint", "peak logit", "held-out loss", "logged loss", "learning rate", "gradient norm", ""]]
    for moment in inspection.history:
        logged = moment.logged or LogEntry(step=0)
        figures = (moment.loss, ".3f"), (logged.loss, ".3f"), (logged.learning_rate, ".2g"), (logged.grad_norm, ".3g")
        diagnosis = inspection.diagnosis
        is_chosen = diagnosis and diagnosis.has_lasting_trouble and diagnosis.step == moment.step
        rows.append(
            [
                PurePath(moment.model).name,
                "" if moment.peak is None else short(moment.peak),
                *("" if value is None else format(value, form) for value, form in figures),
                moment.flaw or ("← go on from here" if is_chosen else ""),
            ]
        )
    filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return list(map(list, zip(*filled, strict=True)))


def _healing_rows(healing: PlannedHealing) -> Rows:
    recipe = healing.recipe
    steps = f"{healing.steps:,} steps of {recipe.batch_windows * recipe.seq_len:,} tokens"
    optimizer = f"{recipe.optimizer.title()} at a peak learning rate of {recipe.learning_rate:.3g}"
    return [("Healing", f"{steps}; LoRA of rank {recipe.rank}; {optimizer}")]


def fidelity_rows(result: Checked) -> Rows:
    fidelity = result.fidelity
    rows = _cooling_rows(result.cooling) if result.cooling else []
    if isinstance(result, Report) and result.added_bias:
        rows.append(_bias_row(result.added_bias, fidelity.measure.unit))
    rows += _error_rows(result)
    if not result.layers:
        return rows
    ratio = f"{result.ceiling_ratio:.1f} × the source's peak (median layer)"
    return [
        *rows,
        ("Logit ceiling", f"{ratio}, at most {short(result.ceiling)}"),
        (
            "Scale invariance",
            f"{fidelity.measure.unit} {fidelity.scale_kl:.1e} with q and k weights × 8; should be near 0",
        ),
    ]


def verification_rows(result: Verification) -> Rows:
    rows = [
        *fidelity_rows(result),
        ("Source's own bf16 noise", f"{result.bf16_noise_kl:.4f}"),
        ("KL by kind", ", ".join(f"{kind} {kl:.4f}" for kind, kl in result.kl_by_kind.items())),
        ("KL by position", ", ".join(f"{span}: {kl:.4f}" for span, kl in result.kl_by_position.items())),
    ]
    for rank, token in enumerate(result.worst_tokens):
        rows.append(("" if rank else "Worst tokens", f"{token.kl:.3f} after {token.context!r}"))
    return rows + change_rows(result)


def change_rows(result: Verification) -> Rows:
    return [
        ("Tokenizer", f"differs in {result.tokenizer_difference}" if result.tokenizer_difference else "the same"),
        ("Config", f"differs in {', '.join(result.changed_settings)}" if result.changed_settings else "agrees"),
        ("Other tensors" if result.is_conversion else "Tensors", _changed_tensors(result.changed_tensors)),
    ]


def _changed_tensors(names: list[str]) -> str:
    """Each kind once, with a star for the number of its layer or expert."""
    kinds = Counter(re.sub(r"\b\d+\b", "*", name) for name in names)
    listed = [kind if count == 1 else f"{kind} × {count}" for kind, count in kinds.items()]
    return f"{len(names)} changed: {', '.join(listed)}" if names else "unchanged"


def cap_rows(inspection: Inspection) -> Rows:
    rows = []
    for cost in inspection.caps:
        if cost.cap is None:
            rows.append(("No cap", f"loss {cost.loss:.3f}"))
            continue
        mark = "  (recommended)" if cost.cap == inspection.recommended_cap else ""
        rows.append((f"--max-logit {cost.cap:g}", f"loss {cost.loss:.3f}, {_count(cost.heads, 'head')} cooled{mark}"))
    return rows


def _error_rows(result: Checked) -> Rows:
    source = "cooled source" if result.cooling and result.cooling.layers else "source"
    healing = result.healing if isinstance(result, Report) else []
    return distance_rows(result.fidelity, source, healing[-1].kl_before if healing else None)


def distance_rows(fidelity: Fidelity, source: str, kl_before_healing: float | None = None) -> Rows:
    """`source` names the model that it was compared with."""
    on = f"on {fidelity.tokens:,} held-out tokens"
    if fidelity.score_shift is not None:
        rows = [("Scores move by", f"{fidelity.score_shift:.3f} of their spread in the {source}, {on}")]
    elif fidelity.cosine is not None:
        rows = [(f"Cosine to the {source}", f"{fidelity.cosine:.5f}, {on}")]
    else:
        rows = [(f"KL to the {source}", f"{fidelity.kl:.4f} nats per token, {on}")]

    if len(fidelity.by_text) > 1:
        by_text = ", ".join(f"{text} {error:.4f}" for text, error in fidelity.by_text.items())
        rows.append(("By text; the worst counts", by_text))
    if far := fidelity.long_range:
        rows.append(("At long range", f"{far.error:.4f}, with positions spread over {far.context:,}"))
    if fidelity.kl is None:
        return rows

    if kl_before_healing is not None:
        rows.append(("KL before healing", f"{kl_before_healing:.4f}"))
    rows += [("Same top token", f"{fidelity.top1:.1%}"), ("Perplexity ratio", f"{fidelity.ppl_ratio:.4g}")]
    if fidelity.recall_ppl_ratio is not None:
        rows.append(("Recall perplexity ratio", f"{fidelity.recall_ppl_ratio:.4g}"))
    if fidelity.loss_before is not None:
        text = "your data" if "data" in fidelity.by_text else "the built-in text"
        rows.append(("Loss", f"{fidelity.loss_before:.3f} before, {fidelity.loss_after:.3f} after, on {text}"))
    return rows


def _bias_row(bias: AddedBias, unit: str) -> tuple[str, str]:
    error = f"{'about ' if bias.is_estimate else ''}{bias.error_without:.2g}"
    cost = "mlx-lm can't load the result, and the biases will train; --no-bias forbids them"
    return "Biases added", f"to q, k and v, to avoid {unit} {error}. {cost}"


def _cooling_rows(cooling: Cooling) -> Rows:
    if not cooling.layers:
        return [("Cooled", f"nothing: every layer is under {cooling.max_logit:g} as it is")]
    where = [f"layer {index} {_cooled_parts(layer)}" for index, layer in cooling.layers.items()]
    if len(where) > _LAYERS_NAMED:
        where[_LAYERS_NAMED:] = [f"and {_count(len(where) - _LAYERS_NAMED, 'more layer')}"]
    peak = f"from a peak logit of {short(cooling.peak_before)} to under {short(cooling.max_logit)}"
    cost = f"a change of {cooling.change:.3g}"
    if cooling.loss_before is not None:
        cost = f"held-out loss {cooling.loss_before:.3f} before, {cooling.loss_after:.3f} after"
    return [("Cooled", "; ".join(where)), ("Cooling", f"{peak}; {cost}")]


def _cooled_parts(layer: LayerCooling) -> str:
    if layer.channels:
        return f"gains of {_count(len(layer.channels), 'channel')}"
    return f"{'head' if len(layer.heads) == 1 else 'heads'} {', '.join(map(str, layer.heads))}"


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}" if number == 1 else f"{number:,} {thing}s"


def resume_rows(resume: Resumption | None) -> Rows:
    if resume is None:
        return []
    label = f"Carried from step {resume.step:,}" if resume.step else "Carried"
    rows = [(label, ", ".join(resume.carried) or "nothing: the output is the model alone")]
    return rows + [("Lost", f"{lost.what}: {lost.cause}") for lost in resume.lost]
