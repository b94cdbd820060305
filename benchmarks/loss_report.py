"""The held-out losses, as Markdown tables."""

from __future__ import annotations

import statistics

from loss_plan import BASELINE, EQUAL_STEPS, EQUAL_TIME, FINE_TUNING, PARTS
from loss_results import Results
from networks import SITE_LINK
from report import number_text, table

TITLES = {
    EQUAL_STEPS: "The small model, at equal steps",
    EQUAL_TIME: "The small model, at equal time",
    FINE_TUNING: "Fine-tuning distilgpt2",
}
HOW_TIME_IS_FOUND = f"Time is the steps times the measured time of a step at {SITE_LINK}."


def _final_losses(results: Results, part: str, entry: str) -> dict[str, float]:
    return {seed: row["curve"][-1][1] for seed, row in results.by_seed(part, entry).items()}


def _change(own: dict[str, float], baseline: dict[str, float]) -> str:
    """Seed by seed, since seeds differ by more than most settings."""
    changes = [own[seed] / baseline[seed] - 1 for seed in own if seed in baseline]
    if not changes:
        return ""
    spread = f" ({min(changes):+.2%} to {max(changes):+.2%})" if len(changes) > 1 else ""
    return f"{statistics.fmean(changes):+.2%}{spread}"


def _cost_cells(results: Results, entry: str, steps: int) -> list[str]:
    if not (cost := results.cost(entry)):
        return ["", "", ""]
    return list(map(number_text, (cost["MB"], cost["ms"], steps * cost["ms"] / 1e3)))


def _table(results: Results, part: str) -> str:
    is_timed = part != FINE_TUNING
    baseline = _final_losses(results, part, BASELINE)
    rows = []
    for entry in PARTS[part]:
        if not (losses := _final_losses(results, part, entry)):
            continue
        steps = results.steps(part, entry)
        costs = _cost_cells(results, entry, steps) if is_timed else []
        loss = f"{statistics.fmean(losses.values()):.4f}"
        change = "" if entry == BASELINE else _change(losses, baseline)
        rows.append([entry, f"{steps:,}", *costs, str(len(losses)), loss, change])
    costs = ["MB a step", "ms a step", "seconds"] if is_timed else []
    header = ["setting", "steps", *costs, "seeds", "loss", f"beside {BASELINE}"]
    return f"{TITLES[part]}:\n\n{table(header, rows)}" if rows else ""


def tables(results: Results) -> str:
    link = f"{HOW_TIME_IS_FOUND}\n{results.link}\n" if results.link else ""
    return "\n".join(filter(None, [link, *(_table(results, part) for part in TITLES)]))
