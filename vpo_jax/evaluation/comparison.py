"""Which results are of the same problems, and how they differ there."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.metrics import Estimates, average
from vpo_jax.evaluation.runs import MEASURE, Results
from vpo_jax.files import differences

_PromptIds = Callable[[Results], Collection[str]]
_CHECKSUMS = {"data_checksum": "the content of the test data", "task_code": "the task's own code"}


class Pair(NamedTuple):
    """Two results on the same problems."""

    name: str
    baseline: str
    prompts: dict[str, str]  # for each problem that both have, its id here and its id in the baseline

    @property
    def label(self) -> str:
        return f"{self.name} − {self.baseline}"

    def tables(self, results: Mapping[str, Results]) -> tuple[list[CandidateRow], list[CandidateRow]]:
        """The rows of the shared problems, under the baseline's ids."""
        own, other, ids = results[self.name].candidates, results[self.baseline].candidates, set(self.prompts.values())
        renamed = [
            dataclasses.replace(x, prompt_id=self.prompts[x.prompt_id]) for x in own if x.prompt_id in self.prompts
        ]
        return renamed, [row for row in other if row.prompt_id in ids]


def find_pairs(results: Mapping[str, Results], prompt_ids: _PromptIds) -> tuple[list[Pair], list[str]]:
    """Pairs each result with the first before it that is of the same problems. Also says where that falls short."""
    pairs, notes, names = [], list[str](), list(results)
    for name, own in results.items():
        notes += (
            f"The {x['of']} of {name} was edited during training, after step {x['after_step']}." for x in own.edits
        )
    for position, name in enumerate(names[1:], 1):
        own = results[name]
        obstacles = {x: _obstacle(own, results[x], prompt_ids) for x in names[:position]}
        if obstacle := obstacles[names[0]]:
            notes.append(f"{name} is not paired with {names[0]}: {obstacle}.")
        baseline = next((other for other, obstacle in obstacles.items() if not obstacle), None)
        if changes := unlike(own, other := results[baseline or names[0]]):
            notes.append(f"{name} was not measured as {baseline or names[0]} was: {'; '.join(changes)}.")
        if baseline is None:
            continue
        pairs.append(pair := Pair(name, baseline, _shared(own, other, prompt_ids)))
        if (sizes := (len(prompt_ids(own)), len(prompt_ids(other)))) != (len(pair.prompts),) * 2:
            notes.append(
                f"{name} has {sizes[0]} prompts and {baseline} has {sizes[1]}. "
                f"Their difference is taken on the {len(pair.prompts)} that they share."
            )
        if not _have_checksums(own, other):
            notes.append(
                f"{name} and {baseline} are paired by the positions of their problems, since an earlier release stored "
                "no checksums of them, and few settings. If the test data has changed between the two, evaluate again."
            )
    return pairs, notes


def searched(search: Results) -> list[str]:
    """The ids of a search's problems. One whose replies were all unscored has no row in the table."""
    listed = search.label.get("problems")
    return [str(problem) for problem in listed] if isinstance(listed, list) else []


def solved_difference(search: Results, baseline: Results, prompts: Mapping[str, str]) -> Estimates:
    """The paired difference in the share of problems whose returned answer is right, each at its whole budget."""
    own, other = ({row.prompt_id for row in x.candidates if row.selected and row.solved} for x in (search, baseline))
    gains = [{"solved": float(here in own) - float(there in other)} for here, there in prompts.items()]
    return Estimates(*average(gains, seed=0))


def unlike(own: Results, other: Results, but: str = "search") -> list[str]:
    """A phrase for each setting of the measurement that both state, with another value."""
    mine, theirs = ((x.source or {}) | x.label for x in (own, other))
    return [
        f"{_CHECKSUMS[name]} differs" if name in _CHECKSUMS else f"{name} is {mine[name]!r} against {theirs[name]!r}"
        for name in MEASURE
        if name in mine and name != but and differences(theirs, {name: mine[name]})
    ]


def _have_checksums(*results: Results) -> bool:
    return all(x.candidates and all(row.problem for row in x.candidates) for x in results)


def _shared(own: Results, other: Results, prompt_ids: _PromptIds) -> dict[str, str]:
    """Problems are matched by their content, wherever they stand in the data, and else by their ids."""
    if not _have_checksums(own, other):
        ids = set(prompt_ids(own))
        return {prompt: prompt for prompt in prompt_ids(other) if prompt in ids}
    mine, theirs = _by_checksum(own), _by_checksum(other)
    return {here: there for x in theirs for here, there in zip(mine.get(x, ()), theirs[x], strict=False)}


def _by_checksum(results: Results) -> dict[str | None, list[str]]:
    """A record can stand in the data twice."""
    ids = collections.defaultdict(list)
    for prompt, checksum in {row.prompt_id: row.problem for row in results.candidates}.items():
        ids[checksum].append(prompt)
    return ids


def _obstacle(own: Results, other: Results, prompt_ids: _PromptIds) -> str:
    """Why two results cannot be paired; empty if they can."""
    unrecorded, checked = own.source is None or other.source is None, _have_checksums(own, other)
    if own.source is not None and other.source is not None:
        if own.source["small"] != other.source["small"]:
            return "they are of different problems, since a tiny policy gets the small form of a task"
        for name, value in own.source.items():
            if differences(other.source, {name: value}) and not (checked and name in ("data", "split")):
                if name == "task_code" and _have_checksums(own) != _have_checksums(other):
                    return "an earlier release took its checksum of the task's code in another way. Evaluate again"
                if name == "task_code":
                    return "they are of different tasks, since the task's own code differs between them"
                return f"they are of different problems, since {name} is {value!r} against {other.source[name]!r}"
    if not (own.candidates and other.candidates):
        return "that needs the candidates.jsonl of both"
    if not _shared(own, other, prompt_ids) or (unrecorded and set(prompt_ids(own)) != set(prompt_ids(other))):
        return f"they are of different problems, since their {'records' if checked else 'prompt ids'} differ"
    if unrecorded:
        return "no results.json says which task and data one of them is of, so equal ids need not be equal problems"
    return ""
