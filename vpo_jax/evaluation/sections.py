"""The plots and tables that reports and verdicts share."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from vpo_jax.evaluation import plots
from vpo_jax.evaluation.curves import Panel, drop_constant, over_k
from vpo_jax.evaluation.metrics import Estimates, shown_metrics
from vpo_jax.evaluation.page import Block, Notice, Picture, Table

PAIRED = (
    "Each difference is taken prompt by prompt and then averaged, so that how hard a prompt is cancels out. "
    "An interval that leaves out 0 shows a difference between these two policies, not yet between their methods: "
    "that takes several training seeds."
)

FAMILIES = {
    "best": "The expected best score among k of a prompt's candidates, as a mean over prompts.",
    "weighted_best": "The expected best among k when the objectives get random weights, as a mean over weights and "
    "prompts. It is high where a pool holds a good answer for each way of weighing them.",
    "ordered_best": "The expected best among k for a search that takes whole replies, each in the order of writing.",
    "ordered_weighted_best": "The same search, when the objectives get random weights.",
    "recall": "The share of the wanted documents that k queries find, taken as whole replies in the order of writing.",
}

_MAX_PANELS = 18
_DECIMALS = {"tokens@": 1, "tokens_": 0, "sampled_tokens": 0}  # by the start of a metric's name; all others have 3


def curve_blocks(panels: Sequence[Panel], styles: plots.Styles, caption: str, ranking: str = "") -> Iterator[Block]:
    """A figure of the panels that vary, and a line about the rest. `ranking` is as in `plots.draw_panels`."""
    panels, constant = drop_constant(panels)
    if panels:
        yield Picture(plots.panels_figure(panels[:_MAX_PANELS], styles, ranking), caption)
    if constant:
        yield f"Constant, and so not drawn: {'; '.join(constant)}."
    if rest := panels[_MAX_PANELS:]:
        yield Notice(f"Logged, but not drawn for lack of room: {', '.join(panel.title for panel in rest)}.")


def k_panel(found: Mapping[str, Estimates], family: str, start: int = 1) -> Panel:
    words = family.replace("_", " ")
    title = f"{words.capitalize()} of k" if start == 1 else f"Close-up, from k = {start}"
    curves = {name: over_k(estimates, family, start) for name, estimates in found.items()}
    return Panel(title, curves, "k (candidates)", f"{words}@k", log_x=True)


def cost_panel(found: Mapping[str, Estimates], family: str) -> Panel:
    """The same curves over the tokens that k candidates cost. A run whose cost is not known has none."""
    panel, costs = k_panel(found, family), {name: over_k(x, "tokens").y for name, x in found.items()}
    known = {name: x._replace(x=costs[name]) for name, x in panel.curves.items() if len(x.x) == len(costs[name])}
    return panel._replace(
        title=panel.title.replace("of k", "by cost"),
        curves=known,
        xlabel="sampled tokens for each problem",
        log_x=False,
    )


def best_at_k_panels(found: Mapping[str, Estimates], family: str = "best") -> list[Panel]:
    """The curve over log k, the large k alone, where small differences would not show, and the curve over tokens."""
    start = max((k for estimates in found.values() for k in estimates.ks(family)), default=0) // 3
    return [k_panel(found, family, first) for first in ([1, start] if start > 2 else [1])] + [cost_panel(found, family)]


def metrics_table(corner: str, found: Mapping[str, Estimates], metrics: Iterable[str], *, sign: bool = False) -> Table:
    """A row for each metric, and a column for each run."""
    return Table([corner, *found], [[name, *(cell(x, name, sign) for x in found.values())] for name in metrics])


def cell(estimates: Estimates, metric: str, sign: bool = False) -> str:
    if metric not in estimates.metrics:
        return "–"
    decimals = next((count for prefix, count in _DECIMALS.items() if metric.startswith(prefix)), 3)
    form = f"{'+' * sign}z.{decimals}f"
    bounds = " to ".join(format(bound, form) for bound in estimates.intervals.get(metric, ()))
    return format(estimates.metrics[metric], form) + (f" ({bounds})" if bounds else "")


def union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(groups)))


def metric_names(found: Iterable[Estimates]) -> list[str]:
    """The metrics to show, by family: best@8 of one run comes between best@3 and best@10 of another."""
    shown = shown_metrics(found := list(found))
    metrics = [name for name in union(estimates.metrics for estimates in found) if name in shown]
    families = [metric.partition("@")[0] for metric in metrics]
    return sorted(metrics, key=lambda metric: (families.index(metric.partition("@")[0]), len(metric), metric))


def families_of(found: Collection[Estimates]) -> list[str]:
    """Those that the runs have, less the weighted ones if they add nothing."""
    shown = {name.partition("@")[0] for name in metric_names(found)}
    gaps = (
        x.metrics[f"weighted_best@{k}"] - x.metrics.get(f"best@{k}", 0) for x in found for k in x.ks("weighted_best")
    )
    weighted = any(abs(gap) > 1e-9 for gap in gaps)
    return [family for family in FAMILIES if family in shown and (weighted or "weighted" not in family)]
