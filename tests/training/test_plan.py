import optax
import pytest
from vpo_jax.methods.registry import MethodFlags

import vpo_jax
from tests.support import plan_of
from vpo_jax.config.fields import defaults_of
from vpo_jax.files import differences
from vpo_jax.methods.base import METHODS, find_method, options_of
from vpo_jax.training.planning import warn_of_unread


def test_the_flags_are_the_built_in_methods_options_with_the_same_defaults():
    options = {option for name in METHODS for option in options_of(find_method(name)).items()}
    assert options == set(defaults_of(MethodFlags).items())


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
    assert plan_of(method="vpo_pool", k=3).settings == plan_of(method="vpo_pool", method_options={"k": "3"}).settings


def test_options_from_the_command_line_get_their_types():
    def own(key, rewards, *, rate=1.0, on=False, name="1", sizes=(), extra=None):
        return rewards.lengths

    given = {"rate": "1e-3", "on": "true", "name": "7", "sizes": "1+2.5", "extra": "some text"}
    wanted = {"rate": 1e-3, "on": True, "name": "7", "sizes": (1, 2.5), "extra": "some text"}
    assert plan_of(method=own, method_options=given).settings["method_options"] == wanted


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


def test_flags_do_not_set_a_users_options_and_say_so(caplog):
    plan = plan_of(method=lambda key, rewards, *, ddof=0: rewards.lengths, ddof=1)
    assert plan.settings["method_options"] == {"ddof": 0} and "--method_options=ddof=VALUE" in caplog.text


def test_a_methods_defaults_hold_until_the_user_says_otherwise():
    defaults = {"loss": lambda tokens: tokens.logprobs, "optimizer": optax.MultiSteps(optax.sgd(0.1), 2), "steps": 7}
    own = vpo_jax.method(lambda key, rewards: rewards.lengths, defaults=defaults)
    plan = plan_of(method=own)
    assert plan.step.loss.given and plan.step.optimizer.rate is None and plan.schedule.steps == 7
    assert plan_of(method=own, steps=3).schedule.steps == 3


def test_a_rate_that_would_reach_0_before_the_default_steps_is_refused():
    with pytest.raises(vpo_jax.UserError, match="short of steps=100"):
        plan_of(decay_steps=10)
