"""Evolution by OpenEvolve, as a strategy of the one search loop.

Each problem has an OpenEvolve process of its own, which forks, and so cannot share one with JAX. It reaches the policy
through the endpoint, on loopback. Its request is the next proposal, and is answered once the reply is scored.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

from vpo_jax import hosts
from vpo_jax.config.evaluation import SearchConfig
from vpo_jax.errors import UserError, import_extra
from vpo_jax.search import evolve_evaluator
from vpo_jax.search.rules import Seen
from vpo_jax.search.strategies import Proposal
from vpo_jax.tasks.base import Task
from vpo_jax.types import Json, Message, Problem, Prompting

if TYPE_CHECKING:  # These modules need an extra.
    from vpo_jax.serving.protocol import ChatRequest, Completion

_LOOPBACK = "127.0.0.1"
_PATIENCE = 7 * 24 * 3600  # seconds: a request waits for the whole batch
_UNLIMITED = 1 << 30


def check_evolution() -> None:
    for module in ("openevolve", "fastapi", "uvicorn"):
        import_extra(module, "evolve")
    if len(hosts.gather(None)) > 1:
        raise UserError("Evolution runs on one host. Leave out --distributed and --coordinator.")


@contextlib.contextmanager
def evolutions(config: SearchConfig, task: Task) -> Iterator[Callable[[Problem], Evolution]]:
    """Gives a function that begins a problem's evolution. All of them end with the `with`."""
    from vpo_jax.serving import endpoint
    from vpo_jax.serving.protocol import RefusalError

    running: dict[str, Evolution] = {}  # by the model name that each one's requests carry

    def backend(request: ChatRequest) -> Future[Completion]:
        if request.model not in running:
            raise RefusalError(404, "model_not_found", "This endpoint belongs to a search.", "model")
        return running[request.model].receive(request.chat)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vpo-evolve-")))
        listener = stack.enter_context(endpoint.listen(_LOOPBACK, 0))
        url = stack.enter_context(endpoint.serving(listener, backend, name="policy", max_request_bytes=_UNLIMITED))

        def begin(problem: Problem) -> Evolution:
            name = secrets.token_hex(16)
            running[name] = Evolution(folder / name, _settings(config, task, problem, url, name))
            stack.callback(running[name].close)
            return running[name]

        yield begin


class Evolution:
    """The first reply gives the initial program. The answers of one reply reach OpenEvolve one iteration each."""

    def __init__(self, folder: Path, settings: Json) -> None:
        self._folder, self._settings = folder, settings
        self._requests: queue.Queue[tuple[list[Message], Future[Completion]]] = queue.Queue()
        self._answers: list[Future[Completion]] = []  # one for each request; the last may be open
        self._programs: dict[str, Seen] = {}
        self._unsent: list[Seen] = []
        self._process: subprocess.Popen[bytes] | None = None

    def receive(self, messages: list[Message]) -> Future[Completion]:
        self._answers.append(answer := Future["Completion"]())
        self._requests.put((messages, answer))
        return answer

    def ask(self) -> Proposal:
        if self._process is None:
            return Proposal()
        messages = self._next_request()
        while self._unsent:
            self._send()
            messages = self._next_request()
        return Proposal(self._parent(messages[-1]["content"]), messages)

    def tell(self, seen: Sequence[Seen]) -> None:
        self._unsent = sorted(seen, key=lambda x: (x.answer is None, -x.score))
        if self._process is None:
            self._start(self._note(self._unsent.pop(0))[1])
        else:
            self._send()

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        from vpo_jax.serving.protocol import RefusalError

        for answer in self._answers:
            if not answer.done():
                answer.set_exception(RefusalError(503, "stopping", "The search has ended."))

    def _start(self, program: str) -> None:
        import yaml

        shutil.copy(evolve_evaluator.__file__, self._folder / "evaluator.py")
        (self._folder / "initial.txt").write_bytes(program.encode())
        (self._folder / "config.yaml").write_text(yaml.safe_dump(self._settings))
        arguments = ["initial.txt", "evaluator.py", "--config=config.yaml", "--output=output"]
        own = {"PYTHONUTF8": "1", "TMPDIR": str(self._folder), "no_proxy": _LOOPBACK, "NO_PROXY": _LOOPBACK}
        with (self._folder / "log.txt").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "openevolve.cli", *arguments, f"--api-base={self._settings['llm']['api_base']}"],
                cwd=self._folder,
                env={name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")} | own,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _next_request(self) -> list[Message]:
        while self._process is not None and self._process.poll() is None:
            with contextlib.suppress(queue.Empty):
                messages, self._open = self._requests.get(timeout=0.2)
                return messages
        log = (self._folder / "log.txt").read_text(errors="replace")[-2000:]
        raise UserError(f"OpenEvolve ended before the budget was spent. Check its installation. Its log ends:\n{log}")

    def _send(self) -> None:
        from vpo_jax.serving.protocol import Choice, Completion

        self._open.set_result(Completion([Choice(self._note(self._unsent.pop(0))[0])]))

    def _note(self, seen: Seen) -> tuple[str, str]:
        """Leaves a candidate's score for the evaluator. Returns its text, and OpenEvolve's program in it."""
        from openevolve.utils.code_utils import parse_full_rewrite

        text = seen.text.replace("\r\n", "\n").replace("\r", "\n")
        program = parse_full_rewrite(text, self._settings["language"]) or ""
        self._programs.setdefault(program, seen)
        self._folder.mkdir(exist_ok=True)
        note = {"score": seen.score, "feedback": seen.feedback}
        (self._folder / evolve_evaluator.note_name(program.encode())).write_text(json.dumps(note))
        return text, program

    def _parent(self, prompt: str) -> Seen | None:
        """The candidate that OpenEvolve's prompt shows as the current program."""
        language = self._settings["language"]
        shown = [code for code in self._programs if f"# Current Program\n```{language}\n{code}\n```" in prompt]
        return self._programs[max(shown, key=len)] if shown else None


def _settings(config: SearchConfig, task: Task, problem: Problem, url: str, name: str) -> Json:
    """OpenEvolve's own defaults, but for whole rewrites, which are what a policy is trained to write."""
    messages, _ = task.start(problem.record, Prompting(goal=problem.prompting.goal))
    llm = {"api_base": url, "api_key": "none", "timeout": _PATIENCE, "retries": 0}
    return {
        "max_iterations": config.budget,
        "checkpoint_interval": _UNLIMITED,
        "random_seed": (config.seed + 1000003 * problem.index) % 2**31,
        "language": task.language,
        "diff_based_evolution": False,
        "max_code_length": _UNLIMITED,
        "llm": {**llm, "models": [{**llm, "name": name}]},
        "prompt": {"system_message": "\n\n".join(message["content"] for message in messages)},
        "database": {"max_snapshot_artifacts": _UNLIMITED},
        "evaluator": {"cascade_evaluation": False, "parallel_evaluations": 1},
    }
