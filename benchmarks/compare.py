"""Times our step and the peers' one after another, each in a process of its own, and prints JSON lines.

    python benchmarks/compare.py --trl_python=ENV1/bin/python --tunix_python=ENV2/bin/python

The peers need environments of their own: `pip install torch trl==1.20.*`, and `pip install google-tunix==0.1.8` on
Python 3.12. A trainer that would exhaust the machine's memory is stopped, and reported so.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from absl import app, flags

flags.DEFINE_string("trl_python", None, "an interpreter that has trl")
flags.DEFINE_string("tunix_python", None, "an interpreter that has google-tunix")
flags.DEFINE_list("workloads", ["2x256", "1x1024"], "prompts x prompt tokens")
flags.DEFINE_integer("new_tokens", 64, "in each reply")
flags.DEFINE_integer("steps", 3, "timed steps, of which the median counts")
flags.DEFINE_list("dtypes", ["float32", "bfloat16"], "of the arithmetic; Tunix runs in float32 only")
flags.DEFINE_float("minutes", 30, "after which a trainer is stopped")
flags.DEFINE_integer("trl_tokens", 2560, "in one of TRL's micro-batches")
FLAGS = flags.FLAGS
HERE = Path(__file__).parent


def measure(command: list[str]) -> dict[str, float] | str:
    """The JSON that the command prints last, or why there is none."""
    limit, deadline = 0.8 * psutil.virtual_memory().available, time.monotonic() + 60 * FLAGS.minutes
    with tempfile.TemporaryFile("w+") as output, subprocess.Popen(command, stdout=output) as process:
        while process.poll() is None:
            if psutil.Process(process.pid).memory_info().rss > limit:
                process.kill()
                return f"stopped at {limit / 2**30:.0f} GB"
            if time.monotonic() > deadline:
                process.kill()
                return f"stopped after {FLAGS.minutes:g} minutes"
            time.sleep(0.5)
        output.seek(0)
        return f"failed ({process.returncode})" if process.returncode else json.loads(output.readlines()[-1])


def main(_: list[str]) -> None:
    first: dict[str, tuple[str, float]] = {}
    for workload, dtype in itertools.product(FLAGS.workloads, FLAGS.dtypes):
        prompts, tokens = map(int, workload.split("x"))
        shared = [f"--prompts={prompts}", f"--prompt_tokens={tokens}", f"--new_tokens={FLAGS.new_tokens}"]
        shared += [f"--steps={FLAGS.steps}", f"--dtype={dtype}"]
        rows = max(rows for rows in (1, 2, 4, 8) if rows == 1 or rows * (tokens + FLAGS.new_tokens) <= FLAGS.trl_tokens)
        results = {"vpo_jax": measure([sys.executable, str(HERE / "step.py"), *shared])}
        for name, python in (("trl", FLAGS.trl_python), ("tunix", FLAGS.tunix_python)):
            if python and (name, dtype) != ("tunix", "bfloat16"):
                script = str(HERE / "peers" / f"time_{name}.py")
                results[name] = measure([python, script, *shared, f"--micro_batch_rows={rows}"])
        seconds = {name: result["step_seconds"] for name, result in results.items() if isinstance(result, dict)}
        ours = seconds.pop("vpo_jax", None)
        speedup = round(min(seconds.values()) / ours, 2) if ours and seconds else None
        line = {"workload": workload, "dtype": dtype, "times_the_faster_peer": speedup}
        if ours and (other := first.setdefault(workload, (dtype, ours)))[0] != dtype:
            line[f"times_our_{other[0]}"] = round(other[1] / ours, 2)
        print(json.dumps(line | results), flush=True)


if __name__ == "__main__":
    app.run(main)
