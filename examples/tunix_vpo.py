"""VPO's pool advantages inside Tunix's GRPO learner, on a small random model.

Tunix passes one number for each completion from its reward functions to its estimator. So the reward function turns the
reward vectors into advantages, and the estimator hands them on. What Tunix logs as rewards are then the advantages.
On Python 3.12, run `pip install google-tunix==0.1.8 chex` and `pip install --no-deps .`, and then this file.
"""

import jax
import numpy as np
import optax
import transformers
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.rl import function_registry, rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout

from vpo_jax import kernels

GROUP, STEPS = 8, 40
history = []


def reward_vector(text):
    """The shares of the text that are capitals, and that are vowels in lower case."""
    return [sum(map(test, text)) / max(len(text), 1) for test in (str.isupper, "aeiou".__contains__)]


def vpo_pool(prompts, completions, **_):
    """Needs whole groups, so leave Tunix's `reward_num_workers` at its default."""
    rewards = np.reshape([reward_vector(text) for text in completions], (-1, GROUP, 2))
    history.append(rewards.max(axis=1).mean(axis=0))
    return kernels.pool_advantages(jax.random.key(len(history)), rewards, k=GROUP // 2).ravel().tolist()


@function_registry.register_advantage_estimator("as_given")
def as_given(rewards, num_generations):
    return rewards


tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
sizes = {"num_layers": 1, "embed_dim": 32, "hidden_dim": 64, "num_heads": 2, "head_dim": 16, "num_kv_heads": 2}
shape = llama.ModelConfig(vocab_size=len(tokenizer), rope_theta=10_000, norm_eps=1e-5, **sizes)

mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
with jax.set_mesh(mesh):
    cluster = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys([rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT], mesh),
        rollout_config=base_rollout.RolloutConfig(max_prompt_length=8, max_tokens_to_generate=2, kv_cache_size=16),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.adam(0.02), max_steps=STEPS, eval_every_n_steps=STEPS + 1
        ),
    )
    actor, reference = (llama.Llama3(shape, rngs=nnx.Rngs(0)) for _ in range(2))
    engine = rl_cluster.RLEngine(actor=actor, reference=reference, tokenizer=tokenizer, cluster_config=cluster)
    config = grpo_learner.GRPOConfig(num_generations=GROUP, beta=0.0, advantage_estimator="as_given")
    grpo_learner.GRPOLearner(engine, config, [vpo_pool]).train([{"prompts": np.array(["Write:"] * 8)}] * STEPS)

print("The best of a group in each dimension, first and last step:", history[0].round(2), history[-1].round(2))
