"""The flags of `vpo check`. Nothing here imports JAX."""

import dataclasses

from vpo_jax.config.fields import Checked, Count, Dtype, Location, Positive, Whole


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckConfig(Checked):
    """What is checked and timed.

    What to run:
      model: A model folder or a hub name, of which only config.json is read. The default is Qwen3-1.7B's shapes, or
        a small model's on a CPU.
      prompts: The prompts in the timed step, each with 8 replies. The default is 16 on each fsdp shard, or 1 on a CPU.
      prompt_tokens: The length of each prompt. The default is 1024, or 64 on a CPU.
      new_tokens: The length of each reply. The default is 256, or 16 on a CPU.
      lora_rank: Time LoRA adapters of this rank. With 0, all weights are trained.

    Machine:
      dtype: The type of the arithmetic. The default is the one that training would choose.
      mesh: How the devices are arranged, as in fsdp=2,tp=2. The default is the one that training would choose.
      peak_tflops: One device's rated speed. The default is the best that a large matrix product reaches on it.
    """

    model: Location | None = None
    prompts: Count | None = None
    prompt_tokens: Count | None = None
    new_tokens: Count | None = None
    lora_rank: Whole = 0
    dtype: Dtype | None = None
    mesh: str = ""
    peak_tflops: Positive | None = None
