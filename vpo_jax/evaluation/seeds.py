"""Finds the runs of a report that differ only in their seed, and gives their verdict."""

import collections
import dataclasses
import json
import re
from collections.abc import Callable, Hashable, Mapping

from vpo_jax.evaluation.candidates import by_prompt
from vpo_jax.evaluation.comparison import find_pairs, searched, unlike
from vpo_jax.evaluation.page import Block, Notice
from vpo_jax.evaluation.runs import Results, Run
from vpo_jax.evaluation.verdict import Row, Tested, Verdict, usual_metrics
from vpo_jax.evaluation.verdict_page import Sections, sections_of
from vpo_jax.types import Json, Record

Groups = Mapping[str, Mapping[int, Run]]  # by a name for them all, and then by seed

_NO_SETTING = "seed", "out", "checkpoint_dir", "workers", "concurrency", "log_to", "versions"


def without_seed(settings: Record) -> Json:
    return {name: x for name, x in settings.items() if name.partition(".")[0] not in _NO_SETTING}


def group_seeds(runs: Mapping[str, Run]) -> Groups:
    """A run that repeats a seed is no further sample of its method, and stands apart."""
    found, repeats = collections.defaultdict[object, dict[str, Run]](dict), collections.Counter[object]()
    for name, run in runs.items():
        key = run.part, json.dumps(without_seed(run.settings), sort_keys=True)
        repeats[key, (seed := run.settings.get("seed", 0))] += 1
        found[key, repeats[key, seed]][name] = run
    patterns = [_pattern(list(group)) for group in found.values()]
    return {
        name if patterns.count(name) == 1 else ", ".join(group): {x.settings.get("seed", 0): x for x in group.values()}
        for name, group in zip(patterns, found.values(), strict=True)
    }


def seed_sections(groups: Groups) -> Sections:
    notes = list[str]()
    rows = _rows(groups, lambda run: run.evaluations, notes)
    for name, group in groups.items():  # Those that have no evaluation yet still have their curves.
        if name not in rows and any(run.history for run in group.values()):
            rows[name] = Row(
                {n: Tested({}, {}, history=x.history, progress=x.progress) for n, x in group.items()}, name
            )
    found = [y for row in rows.values() for x in row.seeds.values() for y in (x, *x.progress.values())]
    headline = f"best@{max((k for x in found for k in x.ks('best')), default=1)}"
    sections = sections_of(Verdict(rows, usual_metrics(found, headline), headline))
    if searches := _rows(groups, lambda run: run.searches, notes):
        budgets = sorted({x.ks("solved")[-1] for row in searches.values() for x in row.seeds.values()})
        metrics = ["solved", *(f"{family}@{k}" for k in budgets for family in ("solved", "tokens"))]
        own = sections_of(Verdict(searches, list(dict.fromkeys(metrics)), "solved"), (), ("solved",))
        sections["Search"] = [*own["Results"], *own["Paired differences"]]
    notices: list[Block] = [Notice(note) for note in notes]
    return sections | {"Results": [*notices, *sections["Results"]]}


def _pattern(names: list[str]) -> str:
    """Names that differ only in their numbers, as one: grpo-*. Others are listed."""
    pieces = [re.split(r"(\d+)", name) for name in names]
    if len({tuple(own[::2]) for own in pieces}) > 1:
        return ", ".join(names)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in zip(*pieces, strict=True))


def _rows(groups: Groups, results_of: Callable[[Run], Mapping[str, Results]], notes: list[str]) -> dict[str, Row]:
    """A row for each place in a group's folders that holds results. `notes` gains what does not compare."""
    rows, firsts = collections.defaultdict[str, dict[int, Tested]](dict), dict[str, Results]()
    for name, group in groups.items():
        steps = [x.label.get("step") or 0 for run in group.values() for x in results_of(run).values()]
        for seed, run in group.items():
            for place, results in results_of(run).items():
                row, step = f"{name}/{place}" if place else name, results.label.get("step") or 0
                budget, sampled = run.settings.get("token_budget"), [x.get("sampled_tokens", 0) for x in run.history]
                if not place and 0 < step < max(steps) and not (budget and max(sampled[:step], default=0) >= budget):
                    notes.append(f"Seed {seed} of {row} was measured at step {step}, and is left out until it is done.")
                    continue
                if changes := unlike(results, firsts.setdefault(row, results), but="seed"):
                    notes.append(f"Seed {seed} of {row} was measured otherwise, and is left out: {'; '.join(changes)}.")
                    continue
                notes += (
                    f"{row}, seed {seed}: {note}" for note in (results.replies.notes() if results.replies else ())
                )
                rows[row][seed] = _tested(results, run, own=not place)
    pairs, more = find_pairs(firsts, lambda x: searched(x) or by_prompt(x.candidates))
    notes += more
    subjects = {name: name for name in rows}
    for pair in pairs:
        subjects[pair.name] = subjects[pair.baseline]
    return {name: Row(seeds, subjects[name]) for name, seeds in rows.items()}


def _tested(results: Results, run: Run, *, own: bool) -> Tested:
    if "search" in results.label:
        solved = {row.prompt_id for row in results.candidates if row.selected and row.solved}
        problems: dict[Hashable, float] = {x: float(x in solved) for x in searched(results) if results.candidates}
        whole = results.metrics[f"solved@{results.ks('solved')[-1]}"]
        return Tested(results.metrics | {"solved": whole}, results.intervals, {"solved": problems})
    found = Tested.of(results.candidates) if results.candidates else Tested(results.metrics, results.intervals)
    return dataclasses.replace(found, history=run.history, progress=run.progress) if own else found
