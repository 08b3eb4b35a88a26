"""Trains and measures the policies of a sweep or a study. What is already in their folders is not done again."""

import contextlib
import dataclasses
import functools
import logging
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import jax

from vpo_jax import hosts
from vpo_jax.config.evaluation import EvalConfig
from vpo_jax.config.settings import TrainConfig
from vpo_jax.credentials import without_secrets
from vpo_jax.errors import UserError, check_choice
from vpo_jax.evaluation.candidates import CandidateRow, by_prompt, read_candidates, write_candidates
from vpo_jax.evaluation.evaluate import joined, measure_parts
from vpo_jax.evaluation.metrics import Estimates
from vpo_jax.evaluation.plan import EvalPlan
from vpo_jax.evaluation.runs import read_metrics
from vpo_jax.evaluation.saving import TABLE, check_folder, set_aside
from vpo_jax.evaluation.verdict import Row, Tested
from vpo_jax.files import differences
from vpo_jax.store.logs import read_log
from vpo_jax.training.assembly import has_finished
from vpo_jax.training.train import fit
from vpo_jax.types import Json, Record

Pools = Mapping[str, Sequence[CandidateRow]]  # by prompt id
Figures = Callable[[EvalConfig, Pools], Mapping[str, Record]]  # further metrics of each problem
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Trial:
    """One policy: a run under one seed, or the starting model."""

    row: str
    arm: str  # Validation chooses among the arms of a row.
    seed: int
    folder: Path
    training: TrainConfig | None
    test: Mapping[str, EvalConfig]  # for each part of a mixture
    validation: Mapping[str, EvalConfig] | None  # None if there is nothing to choose
    temperatures: Sequence[float | None]  # None is the evaluation's default
    test_in: str = "test/{:g}"  # within its folder, for each temperature

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.seed}"


@dataclasses.dataclass(kw_only=True)
class Trials:
    """`metrics` are those that validation may choose by. With `go_on`, an error ends only its own trial."""

    trials: Sequence[Trial]
    metrics: Sequence[str]
    go_on: bool = False
    figures: Figures | None = None
    prepare: Callable[[TrainConfig], TrainConfig] = lambda config: config  # for settings that depend on earlier trials
    failed: dict[Trial, str] = dataclasses.field(default_factory=dict)
    tried: dict[tuple[Trial, float | None], Record] = dataclasses.field(default_factory=dict)  # metrics on validation

    def train(self) -> None:
        """Trains each, and measures it on validation problems."""
        for number, trial in enumerate(self.trials, 1):
            _log.info("[%d/%d] %s", number, len(self.trials), trial)
            with self._attempt(trial):
                self._train(trial)
            for found in (x for (own, _), x in self.tried.items() if own is trial):
                for metric in self.metrics:
                    check_choice("best_metric", metric, found, listed=[x for x in found if "/" not in x])

    def choice(self, row: str, metric: str) -> tuple[list[Trial], float | None]:
        """The trials of a row's best arm, and its temperature.

        An arm that lost a seed yields to those that did not, and a tie goes to the better mean score.
        """
        arms: dict[str, list[Trial]] = {}
        for trial in (x for x in self.trials if x.row == row and x not in self.failed):
            arms.setdefault(trial.arm, []).append(trial)
        options = [(own, x) for own in arms.values() for x in own[0].temperatures]
        ranks = [(len(own), self._mean(own, x, metric), self._mean(own, x, "best@1")) for own, x in options]
        return options[ranks.index(max(ranks))] if options else ([], None)

    def test(self) -> dict[str, Row]:
        """Only what validation has chosen sees the test problems."""
        rows = {}
        for row in dict.fromkeys(trial.row for trial in self.trials):
            trials, temperature = self.choice(row, self.metrics[0])
            seeds = {}
            for trial in trials:
                with self._attempt(trial):
                    seeds[trial.seed] = self._test(trial, temperature)
            others = [x.folder for x in self.trials if x.row == row and x not in trials and x.training]
            tuning = [hosts.on_first_host(functools.partial(read_log, x / "metrics.jsonl")) for x in others]
            if seeds:
                rows[row] = Row(seeds, None, {"run": trials[0].arm, "temperature": temperature}, tuning)
        return rows

    def validation(self) -> list[Json]:
        """The mean figure of each arm at each temperature."""
        found = []
        for row, arm in dict.fromkeys((trial.row, trial.arm) for trial, _ in self.tried if trial not in self.failed):
            own, best = (
                [x for x in self.trials if x.arm == arm and x not in self.failed],
                self.choice(row, self.metrics[0]),
            )
            for x in own[0].temperatures:
                value = self._mean(own, x, self.metrics[0])
                found.append({"run": arm, "temperature": x, "value": value, "chosen": best == (own, x)})
        return found

    def measure(
        self,
        trial: Trial,
        configs: Mapping[str, EvalConfig],
        place: str,
        temperature: float | None,
        *,
        curves: bool = False,
    ) -> Tested:
        """Samples the tables that the trial's folder lacks at `place`."""
        out = trial.folder / place.format(temperature)
        configs = {name: dataclasses.replace(x, temperature=temperature, out=out / name) for name, x in configs.items()}
        sample_once(configs)
        ks = None if curves else [int(k) for x in self.metrics if (k := x.partition("@")[2]).isdecimal()]
        return hosts.on_first_host(
            lambda: Tested.of(joined({name: self._table(x) for name, x in configs.items()}), trial.seed, ks)
        )

    def _train(self, trial: Trial) -> None:
        config = trial.training and self.prepare(trial.training)
        if config and not has_finished(config):
            fit(config)
        for temperature in trial.temperatures if trial.validation else ():
            found = self.measure(trial, trial.validation or {}, "validation/{:g}", temperature)
            self.tried[trial, temperature] = found.metrics

    def _test(self, trial: Trial, temperature: float | None) -> Tested:
        found = self.measure(trial, trial.test, trial.test_in, temperature, curves=True)
        if not trial.training:
            return found
        history, lines = hosts.on_first_host(
            lambda: (read_metrics(trial.folder), read_log(trial.folder / "evaluations.jsonl"))
        )
        progress = {line["step"]: Estimates(line["metrics"], line["intervals"]) for line in lines}
        return dataclasses.replace(found, history=history, progress=progress)

    def _table(self, config: EvalConfig) -> list[CandidateRow]:
        rows = read_candidates(path := Path(str(config.out), TABLE))
        if self.figures:
            own = self.figures(config, by_prompt(rows))
            rows = [dataclasses.replace(row, figures={**(row.figures or {}), **own[row.prompt_id]}) for row in rows]
            write_candidates(rows, path)
        return rows

    def _mean(self, trials: Sequence[Trial], temperature: float | None, metric: str) -> float:
        return statistics.fmean(self.tried.get((x, temperature), {}).get(metric, 0.0) for x in trials)

    @contextlib.contextmanager
    def _attempt(self, trial: Trial) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            known = isinstance(error, UserError)
            if not self.go_on or (jax.process_count() > 1 and not known):  # The other hosts may not have met it.
                raise
            self.failed[trial] = without_secrets({"": f"{type(error).__name__}: " * (not known) + str(error)})[""]
            _log.warning("%s has failed, and the others go on: %s", trial, self.failed[trial])


def sample_once(configs: Mapping[str, EvalConfig]) -> None:
    """Makes the tables that are not yet in their `out`. The configs are of one model."""
    plans = {name: EvalPlan.open(config, inside_run=None) for name, config in configs.items()}
    pool = next(iter(configs.values())).pool
    lacking = hosts.on_first_host(lambda: [name for name, plan in plans.items() if not _kept(plan, pool)])
    measure_parts({name: plans[name] for name in lacking}, pool)


def _kept(plan: EvalPlan, pool: int) -> bool:
    """Whether the folder has the plan's table, though it may have moved with its files. Any other is set aside."""
    folder, wanted = Path(str(plan.out)), {"fold": None, **plan.label, "pool": pool}
    if not (stored := check_folder(folder)):
        return False
    same = (folder / TABLE).exists() and Path(stored["model"]).name == Path(plan.label["model"]).name
    if same and not differences({"fold": None} | stored, {x: wanted[x] for x in wanted if x not in ("model", "data")}):
        return True
    set_aside(folder)
    return False
