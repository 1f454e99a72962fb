"""Results as rows of plain text, for the terminal and the model card."""

from ..families.runtimes import verdict
from ..results.inspection import CapCost, Inspection
from ..results.plan import Plan
from ..results.record import Checked, Cooling, LayerCooling, Report, short

Rows = list[tuple[str, str]]
_LAYERS_NAMED = 8  # the record has them all


def gigabytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def plan_rows(plan: Plan) -> Rows:
    text = plan.text
    origin = "built-in text" if text.rows is None else f"{text.rows:,} rows"
    return [
        ("Input", f"{plan.source} ({plan.layers} layers, {plan.dtype})"),
        ("Output", f"{plan.out} ({plan.architecture})"),
        ("Text", f"{text.tokens:,} tokens in {text.windows:,} windows, from {origin}; digest {text.digest}"),
        ("Sample", repr(plan.sample)),
        ("Download", gigabytes(plan.download_bytes)),
        ("Disk", f"{gigabytes(plan.disk_bytes)} of {gigabytes(plan.disk_free_bytes)} free"),
        (
            "Memory",
            f"about {gigabytes(plan.memory_bytes)} of {gigabytes(plan.memory_free_bytes)} free on {plan.device}",
        ),
        *((runtime, verdict(runtime, problems)) for runtime, problems in plan.runtime_problems.items()),
    ]


def fidelity_rows(result: Checked) -> Rows:
    fidelity = result.fidelity
    ratio = f"{result.ceiling_ratio:.1f} × the source's peak (median layer)"
    unit = "KL" if fidelity.kl is not None else "a change of"
    return [
        *(_cooling_rows(result.cooling) if result.cooling else []),
        *_error_rows(result),
        ("Logit ceiling", f"{ratio}, at most {short(result.ceiling)}"),
        ("Norms run", f"{unit} {fidelity.scale_kl:.1e} when q and k weights grow eightfold"),
    ]


def cap_rows(inspection: Inspection) -> Rows:
    def row(cost: CapCost) -> tuple[str, str]:
        if cost.cap is None:
            return "No cap", f"loss {cost.loss:.3f}"
        mark = "  (recommended)" * (cost.cap == inspection.recommended_cap)
        return f"--max-logit {cost.cap:g}", f"loss {cost.loss:.3f}, {_count(cost.heads, 'head')} cooled{mark}"

    return [row(cost) for cost in inspection.caps]


def _error_rows(result: Checked) -> Rows:
    fidelity, source = result.fidelity, "cooled source" if result.cooling and result.cooling.layers else "source"
    on = f"on {fidelity.tokens:,} held-out tokens"
    by_text = ", ".join(f"{text} {error:.4f}" for text, error in fidelity.by_text.items())
    texts = [("By text; the worst counts", by_text)] * (len(fidelity.by_text) > 1)
    if fidelity.score_shift is not None:
        return [("Scores move by", f"{fidelity.score_shift:.3f} of their spread in the {source}, {on}"), *texts]
    if fidelity.cosine is not None:
        return [(f"Cosine to the {source}", f"{fidelity.cosine:.5f}, {on}"), *texts]
    rows = [(f"KL to the {source}", f"{fidelity.kl:.4f} nats per token, {on}"), *texts]
    if isinstance(result, Report) and result.healing:
        rows.append(("KL before healing", f"{result.healing[-1].kl_before:.4f}"))
    rows += [("Same top token", f"{fidelity.top1:.1%}"), ("Perplexity ratio", f"{fidelity.ppl_ratio:.4g}")]
    if fidelity.recall_ppl_ratio is not None:
        rows.append(("Recall perplexity ratio", f"{fidelity.recall_ppl_ratio:.4g}"))
    return rows


def _cooling_rows(cooling: Cooling) -> Rows:
    if not cooling.layers:
        return [("Cooled", f"nothing: every layer is under {cooling.max_logit:g} as it is")]
    where = [f"layer {index} {_cooled_parts(layer)}" for index, layer in cooling.layers.items()]
    more = [f"and {_count(len(where) - _LAYERS_NAMED, 'more layer')}"] * (len(where) > _LAYERS_NAMED)
    peak = f"from a peak logit of {short(cooling.peak_before)} to under {cooling.max_logit:g}"
    cost = f"a change of {cooling.change:.3g}"
    if cooling.loss_before is not None:
        cost = f"held-out loss {cooling.loss_before:.3f} before, {cooling.loss_after:.3f} after"
    return [("Cooled", "; ".join(where[:_LAYERS_NAMED] + more)), ("Cooling", f"{peak}; {cost}")]


def _cooled_parts(layer: LayerCooling) -> str:
    if layer.channels:
        return f"gains of {_count(len(layer.channels), 'channel')}"
    return f"head{'s' * (len(layer.heads) > 1)} {', '.join(map(str, layer.heads))}"


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"
