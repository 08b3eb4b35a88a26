"""`tool_task` through each family of templates: the collector's ids, and a real training step."""

import json

import numpy as np
import pytest

import vpo_jax
from tests.sampling.chat_models import CALLING, chat_of, write_tokenizer
from vpo_jax.config.plan import Limits
from vpo_jax.data.messages import ToolResults
from vpo_jax.model import hugging_face
from vpo_jax.model.architecture import read_architecture
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.mesh import make_mesh
from vpo_jax.model.policy import Policy, random_params
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.problems import pose
from vpo_jax.rollouts.scorer import PoolScorer
from vpo_jax.sampling.chat import Chat
from vpo_jax.tasks.adapters.tools import tool_task
from vpo_jax.tasks.calls import write_calls
from vpo_jax.tasks.records import read_records
from vpo_jax.training.batching import episode_rows
from vpo_jax.types import Prompting


def repeat(text: str, times: int = 2, loud: bool = False):
    """Repeats.

    Args:
        text: What.
        times: How often.
        loud: In capitals?
    """
    return (text.upper() if loud else text) * times


def reward(record, messages):
    return {"long": len(messages) / 9, "odd": sum(map(ord, messages[-1]["content"])) % 2}


TASK = tool_task([repeat], reward, max_turns=3)


def calling(*arguments, content=""):
    calls = [{"type": "function", "function": {"name": "repeat", "arguments": x}} for x in arguments]
    results = [{"role": "tool", "content": repeat(**x)} for x in arguments]
    return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]


@pytest.fixture(scope="module")
def scorer():
    with PoolScorer(TASK, workers=1, shared=False) as scorer:
        yield scorer


@pytest.mark.parametrize("form", CALLING)
def test_the_ids_are_those_of_transformers_and_only_replies_have_a_loss(form, scorer, tmp_path):
    chat, prompt = chat_of(tmp_path, form), [{"role": "system", "content": "Obey."}, {"role": "user", "content": "Go"}]
    first, second = {"text": "12", "times": 3}, {"text": ' é"\n', "loud": True}
    opening = calling(first) if form == "json" else calling(first, second, content="Both.")
    shown = [*opening, *calling(second), {"role": "assistant", "content": "Done."}]
    (record,) = read_records(TASK, [{"prompt": prompt, "completion": shown}])
    limits = Limits(max_prompt_tokens=999, max_new_tokens=1, max_context_tokens=9999)
    collector = Collector(TASK, chat, None, scorer, limits)
    ((episode,),) = (x.episodes for x in collector.demonstrate([pose(TASK, chat, 0, record, Prompting())], (0,)))
    (row,) = episode_rows(episode)

    text = chat.tokenizer.apply_chat_template([*prompt, *shown], tools=[repeat], tokenize=False).removesuffix("\n")
    assert [*row.prompt, *row.tokens] == chat.tokenizer.encode(text, add_special_tokens=False)
    assert (
        chat.call_format == form and episode.stop == "done" and episode.turns[-1].feedback.metrics["tool_errors"] == 0
    )
    trained = chat.tokenizer.decode(row.tokens[row.weights > 0])
    assert trained == "".join(turn.reply.text + chat.tokenizer.eos_token for turn in episode.turns)
    assert "121212" in text and "121212" not in trained


def test_llamas_own_end_of_a_call_is_not_followed_by_another_end(tmp_path):
    tokenizer = chat_of(tmp_path, "json").tokenizer
    eot, eom = tokenizer.convert_tokens_to_ids(["<|eot_id|>", "<|eom_id|>"])
    chat, results = Chat(tokenizer, (eot, eom)), ToolResults.of([{"role": "tool", "content": "1"}])
    ended, called, cut = (chat.bridge_ids(np.array([last]), results).tolist() for last in (eot, eom, 5))
    assert ended == called and cut == [eot, *ended]


def random_model(folder, form):
    """Many of its tokens are whole calls, so that it makes some."""
    calls = [write_calls("", [{"name": "repeat", "arguments": {"text": str(i)}}], form) for i in range(200)]
    size = Chat.load(write_tokenizer(folder, form, calls)).size
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 480, **sizes}))
    spec = ModelSpec(read_architecture(folder), make_mesh("fsdp=1"))
    hugging_face.write_weights(Policy(spec, random_params(abstract_params(spec), 0)), folder)
    assert size <= 480
    return folder


@pytest.mark.parametrize(("form", "method"), [("hermes", "vpo_pool"), ("json", "grpo"), ("xml", "gdpo")])
def test_the_samplers_logprobs_are_the_trainers(form, method, tmp_path):
    settings = {"prompts_per_step": 1, "max_new_tokens": 2, "kl_coef": 0.0, "mesh": "fsdp=1", "workers": 1}
    model, data = random_model(tmp_path, form), [{"prompt": "Go"}]
    with vpo_jax.Trainer(vpo_jax.TrainConfig(task=TASK, method=method, model=model, data=data, **settings)) as trainer:
        groups = trainer.rollout()
        metrics = trainer.update(groups, trainer.advantages(groups))
    assert metrics["tool_calls"] > metrics["tool_errors"] and metrics["grad_norm"] > 0
    assert metrics["logprob_gap"] < 1e-5
    assert groups[0].problem.objectives == ("long", "odd")
    assert groups[0].episodes[0].rewards.shape == (3 if method == "vpo" else 1, 2)
