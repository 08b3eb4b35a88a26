import json
import pickle
import sys

import pytest

from vpo_jax.errors import UserError
from vpo_jax.tasks.base import NoVerdictError
from vpo_jax.tasks.builtin.vpo import preference
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting

torch = pytest.importorskip("torch")

MOOD, RELEVANCE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "cross-encoder/ms-marco-MiniLM-L6-v2"
RECORD = {"instruction": "What is Paris like?"}
OBJECTIVES = """
import types, torch, transformers

class Objectives(transformers.BertForSequenceClassification):
    def forward(self, input_ids, **_):
        return types.SimpleNamespace(rewards=torch.tensor([[0.0, input_ids.shape[1]]]))
"""


def judge(task, reply):
    return task.step(task.start(task.prepare(RECORD), Prompting())[1], reply).candidates[0].rewards


def folder_with(path, **config):
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config))
    return str(path)


@pytest.fixture(scope="module")
def real():
    try:
        task = make_task("preference", {"models": f"{MOOD}:POSITIVE+{RELEVANCE}"})
        task.load()
    except UserError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        pytest.skip(f"the classifiers cannot be downloaded: {error}")
    return task


def test_real_classifiers_pull_in_different_directions(real):
    assert real.dimensions(RECORD) == (f"{MOOD.split('/')[1]}.POSITIVE", "ms-marco-MiniLM-L6-v2")
    grim = judge(real, "Paris is like a dirty, awful, crowded city.")
    stray = judge(real, "I love wonderful, happy puppies!")
    assert grim[0] < 0.1 < 0.9 < stray[0] <= 1 and 0 <= stray[1] < 0.1 < 0.5 < grim[1]
    assert judge(real, " ") == (0, 0)
    assert all(0 <= reward <= 1 for reward in judge(real, "\ud800 \0"))
    assert len(pickle.dumps(real)) < 2000


def test_rewards_equal_those_of_the_transformers_pipeline(real):
    from transformers import pipeline

    pair = {"text": RECORD["instruction"], "text_pair": "Busy, but fine in spring."}
    mood = {row["label"]: row["score"] for row in pipeline("text-classification", MOOD)(pair, top_k=None)}
    relevance = pipeline("text-classification", RELEVANCE)(pair)["score"]
    assert judge(real, pair["text_pair"]) == pytest.approx((mood["POSITIVE"], relevance), abs=1e-5)


def test_long_text_is_never_cut_in_silence(real, caplog):
    with pytest.raises(NoVerdictError, match=r"takes 512.*truncate=true"):
        judge(real, "nice " * 600)
    cutting = make_task("preference", {"models": RELEVANCE, "truncate": "true"})
    assert judge(cutting, "nice " * 600) == judge(cutting, "nice " * 700)
    assert caplog.text.count("are cut") == 1


def test_names_come_from_the_config_alone(tmp_path, caplog):
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {"1": "good", "0": "bad"}}
    heads = folder_with(tmp_path / "heads", problem_type="regression", **config)
    assert make_task("preference", {"models": heads}).dimensions({}) == ("heads.bad", "heads.good")
    assert not caplog.text
    make_task("preference", {"models": folder_with(tmp_path / "classes", **config)})
    assert "sum to 1" in caplog.text
    for models, message in [
        (f"{heads}:fine", "bad, good"),
        (f"{heads}+{heads}:bad", "Two of the models"),
        (folder_with(tmp_path / "base", architectures=["BertModel"]), "not a sequence classifier"),
        (str(tmp_path), "config.json"),
        ("", "needs a classifier"),
    ]:
        with pytest.raises(UserError, match=message):
            make_task("preference", {"models": models})


def test_a_models_own_code_runs_only_on_request(tmp_path, monkeypatch):
    import transformers

    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = tmp_path / "own"
    config = transformers.BertConfig(vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    config.update({"num_objectives": 2, "auto_map": {"AutoModelForSequenceClassification": "own.Objectives"}})
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    tokenizer = transformers.BertTokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.role }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    (folder / "own.py").write_text(OBJECTIVES)
    with pytest.raises(UserError, match="trust_remote_code=true"):
        make_task("preference", {"models": str(folder)})
    task = make_task("preference", {"models": str(folder), "trust_remote_code": "true"})
    assert task.dimensions({}) == ("own.0", "own.1")
    assert judge(task, "Fine.") == pytest.approx(torch.tensor([0.0, 2.0]).sigmoid().tolist())


def test_a_missing_torch_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match=r"\[preference\]"):
        make_task("preference", {"models": MOOD})


def test_the_splits_share_no_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(preference, "read_records", lambda *_: [{"prompt": str(n % 600)} for n in range(900)])
    task = preference.Preference(models=(folder_with(tmp_path / "m", architectures=["XForSequenceClassification"]),))
    train, test = ({record["prompt"] for record in task.records(split)} for split in ("train", "test"))
    assert (len(train), len(test), train & test) == (100, 500, set())
