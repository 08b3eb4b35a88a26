import pytest

from tests.support import plan_of
from vpo_jax.files import differences
from vpo_jax.methods.base import find_method, options_of
from vpo_jax.methods.registry import METHODS, MethodFlags
from vpo_jax.settings import defaults_of


def test_the_flags_are_the_built_in_methods_options_with_the_same_defaults():
    options = {option for name in METHODS for option in options_of(find_method(name)).items()}
    assert options == set(defaults_of(MethodFlags).items())


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"method": "grpo", "k": 3}, "grpo does not read --k. The methods that do: max_at_k, vpo_pool."),
        ({"method": "vpo", "penalty": 1.0}, "vpo does not read --penalty. The methods that do: rlvp."),
        (
            {"loss": lambda tokens: tokens.logprobs, "kl_coef": 0.1},
            "A given loss is used as it is, so --kl_coef is not read.",
        ),
        ({"best_metric": "best@1"}, "--best_metric is read only with --eval_every."),
        ({"lora_alpha": 8.0}, "--lora_alpha is read only with --lora_rank."),
        ({"method": "vpo_pool", "k": 3, "alpha": 0.5}, None),
    ],
)
def test_a_flag_that_nothing_reads_gets_a_warning(settings, warning, caplog):
    plan_of(**settings)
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
