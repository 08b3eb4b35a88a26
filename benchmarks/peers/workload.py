"""The workload of benchmarks/step.py, for trainers that take prompts as text."""

import argparse
import itertools
import json
import random
import resource
import statistics
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8


class Workload:
    """Makes prompts and random rewards, and times whole steps from one reward call to the next."""

    def __init__(self) -> None:
        parser = argparse.ArgumentParser()
        for name in ("prompts", "prompt_tokens", "new_tokens", "steps", "micro_batch_rows"):
            parser.add_argument(f"--{name}", type=int, required=True)
        parser.add_argument("--dtype", default="float32")
        self.flags = parser.parse_args()
        self._rng = random.Random(0)
        self._marks: list[float] = []

    def prompts(self, count: int, tokens: int) -> list[str]:
        """Each of these words is one token of the model."""
        words = [" red", " green", " blue", " north", " south", " river", " stone", " bridge"]
        return ["".join(self._rng.choices(words, k=tokens)) for _ in range(count)]

    def reward(self, prompts: list[str], completions: list[str], **_: object) -> list[float]:
        self._marks.append(time.perf_counter())
        return [self._rng.random() for _ in completions]

    def report(self, skip: int) -> None:
        """Prints the median step, after the first `skip`."""
        seconds = [later - earlier for earlier, later in itertools.pairwise(self._marks)][skip:]
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(json.dumps({"step_seconds": statistics.median(seconds), "peak_gb": peak_gb, "steps": seconds}))
