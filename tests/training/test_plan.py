import dataclasses
import json

import optax
import pydantic
import pytest

import vpo_jax
from tests.support import SMALL, plan_of
from vpo_jax.cli.flags import flags_of
from vpo_jax.config.fields import defaults_of
from vpo_jax.config.options import options_in
from vpo_jax.config.plan import Plan
from vpo_jax.files import differences
from vpo_jax.methods.base import METHODS, find_method
from vpo_jax.methods.grpo import dapo
from vpo_jax.training.planning import open_tasks, plan_run, warn_of_unread


def test_each_option_of_a_built_in_method_is_a_flag_and_has_one_default():
    defaults = {
        (x, own.default) for name in METHODS for f in find_method(name).functions for x, own in options_in([f]).items()
    }
    flags = {(name, flag.default) for name, flag in flags_of(vpo_jax.TrainConfig).items()}
    assert defaults == flags - set(defaults_of(vpo_jax.TrainConfig).items())


@pytest.mark.parametrize("mixture", [None, {"a": {"task_options": {"train_size": 3}}, "b": {"share": 2}}])
def test_a_plan_is_plain_data_and_its_settings_give_it_again(mixture):
    def plan(config):
        return plan_run(config, open_tasks(config), dataclasses.replace(SMALL, context=8192)).plan

    first = plan(vpo_jax.TrainConfig(task="maze", mixture=mixture, alpha=(1, 2, 1, 1), lora_rank=2, mesh="fsdp=1"))
    assert pydantic.TypeAdapter(Plan).validate_json(json.dumps(dataclasses.asdict(first))) == first
    assert first.settings().keys() == defaults_of(vpo_jax.TrainConfig).keys() - {"accept_edits"}
    assert plan(vpo_jax.TrainConfig(**json.loads(json.dumps(first.settings())))) == first


def test_a_config_knows_what_it_was_given_also_after_replace():
    config = dataclasses.replace(vpo_jax.TrainConfig(task="maze", seed=0, steps=None, token_budget=None), k=3)
    assert config.given == {"task": "maze", "seed": 0, "token_budget": None, "method_options": {"k": 3}}


def test_a_secret_is_on_record_as_hidden_only_if_it_was_given():
    def own(key, rewards, *, api_key="abc"):
        return rewards.lengths

    found = [plan_of(method=own, **given).plan.method.method_options for given in ({}, {"api_key": "def"})]
    assert found == [{}, {"api_key": "(hidden)"}]


def test_a_default_that_depends_on_the_machine_is_none():
    config = vpo_jax.TrainConfig()
    assert [config.dtype, config.remat, config.attention, config.cache_tokens, config.mesh] == [None] * 5


def test_a_built_in_name_gives_that_method_with_some_parts_replaced():
    own = vpo_jax.method("dapo", candidates=2)
    assert (own.collect, own.defaults, own.candidates) == (dapo.collect, dapo.defaults, 2) and dapo.candidates == 1


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"method": "grpo", "k": 3}, "grpo does not read --k. The methods that do: max_at_k, multi_axis, vpo_pool."),
        ({"method": "vpo", "penalty": 1.0}, "vpo does not read --penalty. The methods that do: rlvp."),
        ({"loss": lambda x: x.logprobs, "kl_coef": 0.1}, "--kl_coef is not read: a given loss is used as it is."),
        ({"loss": lambda x: x.logprobs, "method": "dapo"}, None),
        ({"best_metric": "best@1"}, "--best_metric is not read: it needs --eval_every."),
        ({"warm_start_steps": 3}, "--warm_start_steps is not read: it needs --model=tiny."),
        (
            {"method": "sft", "ratio": "sequence"},
            "--ratio is not read: this method samples nothing, and all the others read it.",
        ),
        ({"method": "vpo_pool", "k": 3, "alpha": 0.5}, None),
    ],
)
def test_a_flag_that_nothing_reads_gets_a_warning(settings, warning, caplog):
    plan_of(**settings)
    warn_of_unread(vpo_jax.TrainConfig(**{"model": "a/model"} | settings))
    assert caplog.messages == ([warning] if warning else [])


def test_a_flag_and_its_method_option_are_the_same_run():
    assert plan_of(method="vpo_pool", k=3).plan == plan_of(method="vpo_pool", method_options={"k": "3"}).plan


def test_options_from_the_command_line_get_their_types():
    def own(key, rewards, *, rate=1.0, on=False, name="1", sizes=(), extra=None):
        return rewards.lengths

    given = {"rate": "1e-3", "on": "true", "name": "7", "sizes": "1+2.5", "extra": "some text"}
    wanted = {"rate": 1e-3, "on": True, "name": "7", "sizes": [1, 2.5], "extra": "some text"}
    assert plan_of(method=own, method_options=given).plan.method.method_options == wanted


@pytest.mark.parametrize(
    ("stored", "flag", "other"),
    [
        (7, "7", "8"),
        (1.0, "1", "1.5"),
        (0.5, "0.50", "5"),
        (True, "true", "false"),
        ([1, 2], "1+2", "2+1"),
        (None, "none", "0"),
    ],
)
def test_an_option_from_python_equals_its_text_in_a_flag(stored, flag, other):
    assert not differences({"task_options": {"x": stored}}, {"task_options": {"x": flag}})
    assert differences({"task_options": {"x": stored}}, {"task_options": {"x": other}})


def test_a_short_option_also_sets_a_users():
    assert plan_of(method=lambda key, rewards, *, ddof=0: rewards.lengths, ddof=1).plan.method.method_options == {
        "ddof": 1
    }


def test_a_methods_defaults_hold_until_the_user_says_otherwise():
    defaults = {"loss": lambda tokens: tokens.logprobs, "optimizer": optax.MultiSteps(optax.sgd(0.1), 2), "steps": 7}
    own = vpo_jax.method(lambda key, rewards: rewards.lengths, defaults=defaults)
    plan = plan_of(method=own)
    assert plan.loss.given and plan.optimizer.rate is None and plan.plan.schedule.steps == 7
    assert plan_of(method=own, steps=3).plan.schedule.steps == 3


def test_a_rate_that_would_reach_0_before_the_default_steps_is_refused():
    with pytest.raises(vpo_jax.UserError, match="short of steps=100"):
        plan_of(decay_steps=10)
