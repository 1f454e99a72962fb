"""Results as rows of plain text, for the terminal and the model card."""

from ..families.runtimes import verdict
from ..results.plan import Plan
from ..results.record import Checked, Report

Rows = list[tuple[str, str]]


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
        *((runtime, verdict(problems)) for runtime, problems in plan.runtime_problems.items()),
    ]


def fidelity_rows(result: Checked) -> Rows:
    fidelity, highest = result.fidelity, max(layer.ceiling for layer in result.layers)
    rows = [("KL to the source", f"{fidelity.kl:.4f} nats per token, on {fidelity.tokens:,} held-out tokens")]
    if isinstance(result, Report) and result.healing:
        rows.append(("KL before healing", f"{result.healing[-1].kl_before:.4f}"))
    rows += [("Same top token", f"{fidelity.top1:.1%}"), ("Perplexity ratio", f"{fidelity.ppl_ratio:.4g}")]
    if fidelity.recall_ppl_ratio is not None:
        rows.append(("Recall perplexity ratio", f"{fidelity.recall_ppl_ratio:.4g}"))
    return [
        *rows,
        ("Logit ceiling", f"{result.ceiling_ratio:.1f} × the source's peak (median layer), at most {highest:.0f}"),
        ("Norms run", f"KL {fidelity.scale_kl:.1e} when q and k weights grow eightfold"),
    ]
