"""Times the scoring of 64 rollouts by a judge on loopback that takes 0.5 s for each, through the `openai` client.

    python benchmarks/judge.py

The rollouts arrive one at a time, as they do from the sampler. It prints the seconds of each round, after the workers
have started, and fails if the median at the default concurrency is 3 s or more.
"""

import http.server
import json
import statistics
import sys
import threading
import time

from absl import app, flags

import vpo_jax
from vpo_jax.rollouts.scorer import Job, PoolScorer
from vpo_jax.types import Feedback

flags.DEFINE_integer("rollouts", 64, "in a round")
flags.DEFINE_integer("workers", 2, "verifier processes")
flags.DEFINE_integer("rounds", 3, "for each concurrency")
flags.DEFINE_list("concurrency", ["2", "16"], "to compare with the default")
FLAGS = flags.FLAGS
LATENCY, TARGET = 0.5, 3.0


class SlowJudge(http.server.BaseHTTPRequestHandler):
    """Scores an answer by its last digit."""

    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        digit = int(json.loads(request["messages"][-1]["content"])["answer"][-1])
        time.sleep(LATENCY)
        message = {"role": "assistant", "content": json.dumps({"scores": {"high": digit, "low": 9 - digit}})}
        body = json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 1024


def time_rounds(judge: vpo_jax.Judge, concurrency: int | None) -> list[float]:
    state = judge.start(judge.prepare({"prompt": "Name a number."}), vpo_jax.Prompting())[1]
    seconds = []
    with PoolScorer(judge, workers=FLAGS.workers, shared=False, concurrency=concurrency) as scorer:
        scorer.pool.wait_ready()
        for _ in range(FLAGS.rounds):
            started = time.perf_counter()
            batches = list(scorer.score([Job(i, state, str(i), 1)] for i in range(FLAGS.rollouts)))
            seconds.append(time.perf_counter() - started)
            outcomes = {i: outcome for batch in batches for i, outcome in batch.items()}
            found = {i: x.candidates[0].rewards[0] if isinstance(x, Feedback) else x for i, x in outcomes.items()}
            assert found == {i: i % 10 / 10 for i in range(FLAGS.rollouts)}, found
    return seconds


def main(_: list[str]) -> None:
    with Server(("127.0.0.1", 0), SlowJudge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rubric = {"high": "The number is high.", "low": "The number is low."}
        judge = vpo_jax.Judge(base_url=f"http://127.0.0.1:{server.server_port}/v1", model="slow", rubric=rubric)
        print("| `--concurrency` | median seconds | each round |\n|---|---|---|")
        for concurrency in [*map(int, FLAGS.concurrency), None]:
            median = statistics.median(seconds := time_rounds(judge, concurrency))
            print(f"| {concurrency or 'default'} | {median:.2f} | {', '.join(f'{x:.2f}' for x in seconds)} |")
        server.shutdown()
    if median >= TARGET:
        sys.exit(f"The default took {median:.2f} s, and the target is under {TARGET:g} s.")


if __name__ == "__main__":
    app.run(main)
