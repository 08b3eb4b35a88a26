import pytest

from vpo_jax import UserError
from vpo_jax.credentials import HIDDEN, restore, without_secrets


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        *((name, "abc", HIDDEN) for name in ["api_key", "apiKey", "key", "HF_TOKEN", "judge_key", "db_password"]),
        *((name, "abc", "abc") for name in ["answer_key", "stop_token", "max_tokens", "tokenizer", "keyword"]),
        ("key", 3, 3),
        ("auth", "none", "none"),
        ("auth", ("me", "abc"), (HIDDEN, HIDDEN)),
        ("headers", {"Authorization": "abc", "Accept": "x"}, {"Authorization": HIDDEN, "Accept": "x"}),
        ("url", "postgres://me:a@bc@localhost/db", f"postgres://{HIDDEN}@localhost/db"),
        ("url", "http://localhost/v1?api-key=abc&version=2", f"http://localhost/v1?{HIDDEN}&version=2"),
        ("login", "sk-0123456789abcdefgh", HIDDEN),
    ],
)
def test_secrets_are_hidden_and_other_options_stay(name, value, stored):
    assert without_secrets({name: value}) == {name: stored} == without_secrets({name: stored})


def test_a_hidden_option_has_to_be_given_again():
    stored = without_secrets({"size": 3, "api_key": "abc"})
    assert restore(stored, {"api_key": "new"}) == {"size": 3, "api_key": "new"}
    with pytest.raises(UserError, match="--task_options=api_key=VALUE"):
        restore(stored, None)
