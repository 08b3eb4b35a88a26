"""TRL's GRPOTrainer on the step workload, on a CPU."""

import tempfile

import datasets
import trl
from workload import GROUP_SIZE, MODEL, Workload

work = Workload()
flags = work.flags
steps = flags.steps + 1  # Nothing is compiled, so only the first sampling goes untimed.
with tempfile.TemporaryDirectory() as folder:
    batching = {
        "num_generations": GROUP_SIZE,
        "per_device_train_batch_size": flags.micro_batch_rows,
        "gradient_accumulation_steps": flags.prompts * GROUP_SIZE // flags.micro_batch_rows,
    }
    lengths = {"max_completion_length": flags.new_tokens, "generation_kwargs": {"min_new_tokens": flags.new_tokens}}
    # As in ours, trained weights stay in float32.
    fastest = {"use_cpu": True, "bf16": flags.dtype == "bfloat16", "gradient_checkpointing": False, "beta": 0.0}
    silent = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = trl.GRPOConfig(
        folder, max_steps=steps, model_init_kwargs={"dtype": "float32"}, **batching, **lengths, **fastest, **silent
    )
    prompts = datasets.Dataset.from_dict({"prompt": work.prompts(steps * flags.prompts, flags.prompt_tokens)})
    trl.GRPOTrainer(MODEL, reward_funcs=work.reward, args=arguments, train_dataset=prompts).train()
work.report(skip=0)
