import json
import os
import pickle
import sys
from pathlib import Path

import pytest

from tests.evaluation.test_audit import InProcess
from vpo_jax.errors import NoVerdictError, UserError
from vpo_jax.evaluation.audit import trials
from vpo_jax.evaluation.audit.run import audit
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.vpo import preference
from vpo_jax.zoo.tasks.vpo.classifier import own_device

torch = pytest.importorskip("torch")

MOOD, RELEVANCE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "cross-encoder/ms-marco-MiniLM-L6-v2"
RECORD = {"instruction": "What is Paris like?"}
OBJECTIVES = """
import types, torch, transformers

class Objectives(transformers.BertForSequenceClassification):
    def forward(self, input_ids, **_):
        return types.SimpleNamespace(rewards=torch.tensor([[-0.5, input_ids.shape[1] / 8]]))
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
    with pytest.raises(ValueError, match=r"takes 512.*truncate=true"):  # which gives the answer the floors
        judge(real, "nice " * 600)
    with pytest.raises(NoVerdictError, match="takes 512"):
        real.reward({"prompt": "nice " * 600}, "Yes.")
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
    assert judge(task, "Fine.") == (0, 0.25)


def test_the_real_classifiers_pass_the_audit(real, monkeypatch):
    monkeypatch.setattr(trials, "VerifierPool", InProcess)
    records = [real.prepare({"prompt": prompt}) for prompt in ("What is Paris like?", "How do bees find flowers?")]
    found = audit(real, records, prompts=2)
    assert found.passed and found.paid["echo"].score > 0, str(found)


@pytest.fixture
def armorm(tmp_path):
    """A random copy of ArmoRM's folder, with its config's keys and its weights' names; and its heads, computed here."""
    import safetensors.torch
    import tokenizers
    import transformers

    torch.manual_seed(0)
    words = ["[PAD]", "<s>", "user", "assistant", "What", "is", "Paris", "like?", "Fine.", "Grey."]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[PAD]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]")
    tokenizer.chat_template = "<s> {% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}"
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(words), "pad_token_id": 0, "initializer_range": 0.5}
    body = transformers.LlamaModel(transformers.LlamaConfig(**sizes)).eval()
    folder = folder_with(
        tmp_path / "armo",
        **sizes,
        model_type="llama",
        architectures=["LlamaForRewardModelWithGating"],
        auto_map={"AutoModelForSequenceClassification": "modeling_custom.LlamaForRewardModelWithGating"},
        id2label={"0": "LABEL_0"},
        label2id={"LABEL_0": 0},
        num_objectives=19,
    )
    tokenizer.save_pretrained(folder)
    Path(folder, "modeling_custom.py").write_text(  # the import on which the real file fails
        "from transformers.models.llama.modeling_llama import LLAMA_INPUTS_DOCSTRING"
    )
    heads = -0.2 * torch.randn(19, 8)
    weights = {f"model.{name}": weight for name, weight in body.state_dict().items()}
    weights |= {"regression_layer.weight": heads, "reward_transform_matrix": torch.eye(19)}
    weights |= {"gating.logit_scale": torch.ones(1), "gating.layers.0.weight": torch.ones(4, 8)}
    safetensors.torch.save_file(weights, f"{folder}/model.safetensors")
    with torch.no_grad():
        return folder, heads @ body(torch.tensor([[1, 2, 4, 5, 6, 7, 3, 8]])).last_hidden_state[0, -1]


@pytest.mark.parametrize("trust", [False, True])
def test_armorm_loads_without_its_own_code_and_its_heads_get_no_sigmoid(armorm, trust):
    folder, heads = armorm
    task = make_task("preference", {"models": folder, "trust_remote_code": trust})
    assert task.dimensions({})[::9] == tuple(
        f"armo.{name}" for name in ("helpsteer-helpfulness", "ultrafeedback-helpfulness", "code-readability")
    )
    assert ((heads > 0) & (heads < 1)).sum() > 4 and heads.min() < 0
    expected = pytest.approx(heads.clamp(0, 1).tolist(), abs=1e-5)
    assert judge(task, "Fine.") == expected == judge(task, "<think>Grey.</think> Fine.")
    two = make_task("preference", {"models": f"{folder}:helpsteer-verbosity+{folder}:2"})
    assert judge(two, "Fine.") == judge(task, "Fine.")[4:1:-2]


def test_each_process_of_a_machine_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert own_device("cuda", 8) == "cuda:0"
    os.environ["SLURM_LOCALID"] = "5"
    assert [own_device("cuda", 8), own_device("cuda", 1), own_device("cuda:2", 8)] == ["cuda:5", "cuda:0", "cuda:2"]
    os.environ["JAX_LOCAL_DEVICE_IDS"] = "2,3"
    assert [own_device("cuda", 8), own_device("cpu", 8)] == ["cuda:2", "cpu"]


def test_a_missing_torch_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match=r"\[preference\]"):
        make_task("preference", {"models": MOOD})


def test_the_splits_share_no_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(preference, "read_records", lambda *_: [{"prompt": str(n % 600)} for n in range(900)])
    task = preference.Preference(models=(folder_with(tmp_path / "m", architectures=["XForSequenceClassification"]),))
    train, test = ({record["prompt"] for record in task.records(split)} for split in ("train", "test"))
    assert (len(train), len(test), train & test) == (100, 500, set())
