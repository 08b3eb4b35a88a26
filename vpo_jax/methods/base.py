"""`vpo_jax.method`: what a method is made of, and how a name and some options become one that is ready to run."""

import dataclasses
import functools
import importlib
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Literal, Self, TypedDict, Unpack, cast, overload

import jax

from vpo_jax import user_file
from vpo_jax.config.fields import Options, defaults_of
from vpo_jax.config.options import Option, options_in, own_options, read_options
from vpo_jax.config.settings import TrainConfig
from vpo_jax.errors import UserError, check_choice
from vpo_jax.methods.step import Setup, Step
from vpo_jax.methods.turn_rewards import add_turn_rewards, check_turn_rewards
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.types import Advantages, Group, Head, Json, Prompting, Record, Rewards, Value

_PAPERS = {
    "sft": "sft",
    "grpo": "grpo dapo gdpo maxrl max_at_k multi_axis",
    "vpo": "random_w goal_cond multi_rlvr vpo vpo_pool",
    "vpr": "outcome vpr mc_pr",
    "rlvp": "rlvp",
    "reves": "reves",
    "vprm": "vprm",
    "ppo": "ppo",
    "distill": "distill",
}
METHODS = {name: f"vpo_jax.methods.{file}" for file, names in _PAPERS.items() for name in names.split()}

Estimate = Callable[..., jax.Array | Advantages]


def _sample(step: Step) -> list[Group]:
    return step.sample(step.problems())


def _plain_prompt(setup: Setup, record: Record, seed: object) -> Prompting:
    return Prompting(setup.candidates)


@dataclasses.dataclass(eq=False)
class Method:
    """What `vpo_jax.method` returns. Calling it calls its estimator."""

    estimator: Estimate
    collect: Callable[..., Sequence[Group]] = _sample
    prompting: Callable[..., Prompting] = _plain_prompt
    check: Callable[..., Options | None] = lambda setup: None
    candidates: int | None = 1
    supervised: bool = False
    goal: Literal["deployment", "drawn"] | None = None
    defaults: Options = dataclasses.field(default_factory=dict)
    turn_rewards: bool = False
    head: Head | None = None

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.estimator, updated=())

    def __call__(self, key: jax.Array, rewards: Rewards, **options: Value) -> jax.Array:
        return cast(jax.Array, self.estimator(key, rewards, **options))

    @property
    def functions(self) -> list[Callable[..., object]]:
        return [*(getattr(self, hook) for hook in _HOOKS), *(self.head or ()), *[add_turn_rewards] * self.turn_rewards]

    @property
    def options(self) -> dict[str, Option]:
        """The keyword-only arguments of its functions."""
        return options_in(self.functions)

    def with_defaults(self, config: TrainConfig) -> TrainConfig:
        """The config, with the method's own values in place of None."""
        for name in self.defaults:
            check_choice("default of a method:", name, [x for x, v in defaults_of(TrainConfig).items() if v is None])
        return dataclasses.replace(config, **{x: v for x, v in self.defaults.items() if getattr(config, x) is None})

    def read_options(self, name: str, given: Options) -> Json:
        """Every option's value. One that only other built-in methods read is dropped with a warning."""
        known, own = self.options, dict(given)
        for option in [x for x in given if x not in known]:
            if not (readers := [other for other in METHODS if option in find_method(other).options]):
                check_choice(
                    f"setting, or option of {name}:", option, [*known, *defaults_of(TrainConfig)], listed=known
                )
            else:
                message = "%s does not read --%s. The methods that do: %s."
                logging.getLogger(__name__).warning(message, name, option, ", ".join(readers))
                del own[option]
        return read_options(name, "method_options", known, own)

    def prepared(self, setup: Setup, options: Options) -> Self:
        """The method with its options given to each function that takes them, once it has checked the run."""
        self._check_run(setup)
        filled = functools.partial(self.check, **own_options(self.check, options))(setup) or {}
        options = {**options, **{name: x for name, x in filled.items() if options.get(name) is None}}
        hooks: Json = {hook: _given(getattr(self, hook), options) for hook in _HOOKS}
        if self.turn_rewards:
            check_turn_rewards(setup, **(added := own_options(add_turn_rewards, options)))
            plain = hooks["estimator"]
            hooks["estimator"] = lambda key, rewards: add_turn_rewards(plain(key, rewards), rewards, **added)
        head = self.head and Head._make(_given(function, options) for function in self.head)
        return dataclasses.replace(self, **hooks, head=head)

    def _check_run(self, setup: Setup) -> None:
        name, task = setup.method, setup.task
        if setup.teacher and self.supervised:
            raise UserError(f"A teacher scores the student's own samples, and {name} has none. Use --method=distill.")
        if setup.group_size < 2 and not (self.supervised or self.head or setup.teacher):
            raise UserError(
                f"group_size is 1, but {name} compares a prompt's rollouts with each other, so a group of one has no "
                "gradient. Use --group_size=8, or at least 2."
            )
        if setup.candidates > 1 and self.candidates == 1:
            raise UserError(f"{name} takes one answer a reply. Leave out --candidates, or use --method=vpo_pool.")
        if setup.revisions and (self.candidates or setup.candidates) > 1:
            raise UserError(f"{name} does not train on revisions. Leave out --revisions, or use reves or outcome.")
        if setup.revisions and not isinstance(task, SingleTurnTask):
            raise UserError(
                f"Only a single answer can be revised, and {task.name!r} takes turns. Leave out --revisions."
            )


class _Arguments(TypedDict, total=False):
    collect: Callable[..., Sequence[Group]]
    prompting: Callable[..., Prompting]
    check: Callable[..., Options | None]
    candidates: int | None
    supervised: bool
    goal: Literal["deployment", "drawn"] | None
    defaults: Options
    turn_rewards: bool
    head: Head | None


_HOOKS = {
    "estimator": ("key", "rewards"),
    "collect": ("step",),
    "prompting": ("setup", "record", "seed"),
    "check": ("setup",),
}


@overload
def method(estimator: Estimate | str, /, **arguments: Unpack[_Arguments]) -> Method: ...
@overload
def method(**arguments: Unpack[_Arguments]) -> Callable[[Estimate], Method]: ...
def method(
    estimator: Estimate | str | None = None, /, **arguments: Unpack[_Arguments]
) -> Method | Callable[[Estimate], Method]:
    """Makes a method of an estimator, `(key, rewards) -> advantages`. Use it as a decorator.

    The estimator is compiled. It takes a random key and the step's `Rewards`, and returns an advantage for each
    episode, `[B, G]`, or for each turn, `[B, G, T]`, or an `Advantages`. The keyword-only arguments of the estimator
    and of the functions below are the method's options, which `method_options` sets.

    Given a method, or a built-in one's name, it returns that method with the arguments below replaced.

    Args:
      collect: `(step) -> groups` to train on, from a `Step`. The default is `step.sample(step.problems())`.
      prompting: `(setup, record, seed) -> Prompting`, how each record is posed. `np.random.default_rng` takes the seed.
      check: `(setup) -> None`, called before any long work. It raises `UserError` for a run that the method cannot
        train, and may return values for options whose defaults depend on the run.
      candidates: the default number of answers in one reply, or of attempts in one chat with an environment. With 1,
        the method takes no more. With None it takes any number, and one by default.
      supervised: the method learns from demonstrations. It needs no group, and its default rate is ten times higher.
      goal: the weights that its prompts state when it is evaluated, "deployment" or "drawn".
      defaults: its own values for those fields of `TrainConfig` whose default is None, such as `kl_coef` or `loss`.
      turn_rewards: it also takes the options `path_penalty`, `path_bonus`, `shaping_steps` and `oracle_weight`, which
        add an environment's rules and oracle to its advantages.
      head: a `Head` that learns with the policy. The estimator reads `rewards.predictions`, and returns its `targets`.
    """
    for name in arguments:
        check_choice("argument of vpo_jax.method:", name, list(_Arguments.__annotations__))
    if estimator is None:
        return functools.partial(method, **arguments)
    given = isinstance(estimator, str | Method)
    made = dataclasses.replace(find_method(estimator) if given else Method(cast(Estimate, estimator)), **arguments)
    for hook, names in _HOOKS.items():
        try:
            inspect.signature(getattr(made, hook)).bind(*names, **options_in([getattr(made, hook)]))
        except TypeError:
            raise UserError(f"A method's {hook} must be a function of ({', '.join(names)}, *, options).") from None
    if not isinstance(made.head, Head | None):
        raise UserError(f"A method's head is {made.head!r:.80}. Give a vpo_jax.Head(init, predict, loss).")
    if made.candidates is not None and (not isinstance(made.candidates, int) or made.candidates < 1):
        raise UserError(f"A method's candidates is {made.candidates!r}. Give a whole number, 1 or more.")
    return made


def find_method(spec: object) -> Method:
    """A built-in method's name, "path/to/file.py:name", a method, or a bare estimator."""
    if isinstance(spec, str) and not user_file.split_reference(spec, "method"):
        check_choice("method", spec, [*METHODS, "path/to/file.py:name"])
        spec = getattr(importlib.import_module(METHODS[spec]), spec)
    found = user_file.load(spec, "method")
    return found if isinstance(found, Method) else method(found)


def _given(function: Callable[..., Value], options: Options) -> Callable[..., Value]:
    return functools.partial(function, **own) if (own := own_options(function, options)) else function
