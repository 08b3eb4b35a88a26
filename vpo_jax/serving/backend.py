"""The policy behind the endpoint. Requests that are waiting together, and sample alike, share a batch."""

import dataclasses
import itertools
import threading
import zlib
from typing import NamedTuple, Self

import numpy as np

from vpo_jax.config.plan import Sampling
from vpo_jax.errors import UserError
from vpo_jax.model.policy import Policy
from vpo_jax.rollouts.problems import asking_for
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.engine import Engine
from vpo_jax.sampling.forms import form_for
from vpo_jax.sampling.padding import bucket
from vpo_jax.sampling.protocol import Form, Request
from vpo_jax.serving.protocol import MAX_TOP_LOGPROBS, Answer, ChatRequest, Completion, RefusalError
from vpo_jax.serving.reader import Reading, ReplyReader
from vpo_jax.tasks.base import SingleTurnTask, Task, blank_answers

_MINIMUM_TEMPERATURE = 1e-5  # Under it, sampling is greedy, and the division could overflow.
_STREAMED, _WHOLE = 1, 32  # tokens between looks at the replies
_STOPPING = 503, "stopping", "The server is stopping."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Serving:
    """The server's own settings."""

    seed: int
    candidates: int
    free_form: bool
    closing_tags: bool
    max_context_tokens: int
    max_choices: int
    max_waiting: int


class _Job(NamedTuple):
    shape: tuple[Sampling, int]  # with the number of replies: what the requests of one batch have in common
    prompt: np.ndarray
    seeds: np.ndarray  # [replies, 2]
    choices: int
    reading: Reading
    report_every: int
    answer: Answer
    form: Form | None  # of several answers, unless the policy writes their tags

    def request(self, number: int, group: int, reply: int) -> Request:
        return Request(number, group, self.prompt, self.seeds[reply], form=self.form)


class PolicyBackend:
    """A `Backend`. `task` knows how to ask for several answers, and is needed only for that."""

    def __init__(self, config: Serving, sampling: Sampling, policy: Policy, chat: Chat, task: Task | None) -> None:
        self._config, self._sampling, self._policy, self._chat = config, sampling, policy, chat
        self._task = task if isinstance(task, SingleTurnTask) else None
        self._changed = threading.Condition()  # guards the next three
        self._waiting: list[_Job] = []
        self._closed = False
        self._numbers = itertools.count()
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Finishes the batch in hand, and turns the rest away."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        for job in self._waiting:
            if job.answer.set_running_or_notify_cancel():
                job.answer.set_exception(RefusalError(*_STOPPING))

    def __call__(self, request: ChatRequest) -> Answer:
        job = self._plan(request)
        with self._changed:
            if self._closed:
                raise RefusalError(*_STOPPING)
            if len(self._waiting) >= self._config.max_waiting:
                raise RefusalError(429, "queue_full", f"{len(self._waiting)} requests are waiting. Try again soon.")
            self._waiting.append(job)
            self._changed.notify()
        return job.answer

    def _plan(self, request: ChatRequest) -> _Job:
        config = self._config
        if (request.n or 1) > config.max_choices:
            message = f"n is over {config.max_choices}. Lower it, or raise the server's --max_choices."
            raise RefusalError(400, "invalid_request", message, "n")
        messages = request.chat
        tools = messages[0].get("tools", ()) if request.tools and request.tool_choice != "none" else ()
        for name in ("tools",) * bool(tools) + ("logprobs",) * bool(request.logprobs):
            if config.candidates > 1:
                message = (
                    f"This server cuts each reply into answers, so it has no {name}. Start it with --candidates=1."
                )
                raise RefusalError(400, "invalid_request", message, name)
        try:
            prompt = self._chat.prompt_ids(asking_for(config.candidates, self._task, messages))
            call_format = self._chat.call_format if tools else None
        except UserError as error:
            raise RefusalError(400, "invalid_request", str(error), "messages") from None
        if not len(prompt):
            raise RefusalError(400, "invalid_request", "The messages hold no token. Write some text.", "messages")
        room, asked = config.max_context_tokens - len(prompt), request.max_completion_tokens or request.max_tokens
        if (asked or 1) > room:
            message = (
                f"A prompt of {len(prompt)} tokens and a reply of {asked or 1} do not fit the context of "
                f"{config.max_context_tokens}. Shorten the messages, or lower max_tokens."
            )
            raise RefusalError(400, "context_length_exceeded", message, "messages")
        max_tokens, choices = asked or min(self._sampling.max_new_tokens, room), request.n or config.candidates
        temperature = self._sampling.temperature if request.temperature is None else request.temperature
        temperature = 0.0 if temperature < _MINIMUM_TEMPERATURE else temperature
        sampling = dataclasses.replace(
            self._sampling,
            temperature=temperature,
            top_p=request.top_p or 1.0,
            max_new_tokens=bucket(max_tokens),
            few_shapes=True,
        )
        replies = -(-choices // config.candidates)
        with self._changed:
            key = [1, config.seed, next(self._numbers)] if request.seed is None else [0, request.seed % 2**64]
        # Some clients send one seed with every prompt, whose replies should still be independent.
        seeds = np.random.SeedSequence([zlib.crc32(prompt.tobytes()), *key]).generate_state(2 * replies)
        reading = Reading(
            max_tokens=max_tokens,
            stops=[request.stop] if isinstance(request.stop, str) else request.stop or [],
            top_logprobs=request.top_logprobs or 0 if request.logprobs else None,
            in_reasoning=self._chat.opens_reasoning(prompt),
            call_format=call_format,
            tools=tools,
            one_call=request.parallel_tool_calls is False,
            task=self._task,
            candidates=config.candidates,
        )
        every = _STREAMED if request.stream else _WHOLE
        answers = None if config.free_form else blank_answers(self._task, config.candidates)
        lengths = max_tokens, config.max_context_tokens
        form = form_for(answers, self._chat, prompt, *lengths, config.closing_tags) if answers else None
        return _Job((sampling, replies), prompt, seeds.reshape(-1, 2), choices, reading, every, Answer(), form)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._waiting)
                if self._closed:
                    return
                shape = self._waiting[0].shape
                jobs = [job for job in self._waiting if job.shape == shape]
                self._waiting = [job for job in self._waiting if job.shape != shape]
            if jobs := [x for x in jobs if not x.answer.abandoned and x.answer.set_running_or_notify_cancel()]:
                self._answer(shape[0], jobs)

    def _answer(self, sampling: Sampling, jobs: list[_Job]) -> None:
        """Each job is answered as soon as its own replies end. Sampling stops when nobody waits for more."""
        every = min(job.report_every for job in jobs)
        top = MAX_TOP_LOGPROBS * any(job.reading.top_logprobs for job in jobs)  # Each number would be a compile.
        sampling = dataclasses.replace(sampling, report_every=every, top_logprobs=top)
        positions = list(np.ndindex(len(jobs), len(jobs[0].seeds)))
        readers = [[ReplyReader(self._chat, job.reading) for _ in job.seeds] for job in jobs]
        try:
            engine = Engine(self._policy, self._chat, sampling, usual=(1, len(jobs[0].seeds)))
            engine.submit([jobs[b].request(i, b, g) for i, (b, g) in enumerate(positions)])
            for finished in engine.results():
                for number, draws in engine.progress().items():
                    b, g = positions[number]
                    if jobs[b].form is None:
                        readers[b][g].read(draws)
                    elif number in finished:
                        readers[b][g].finish(finished[number])
                for job, own in zip(jobs, readers, strict=True):
                    if not job.answer.done():
                        _report(job, own)
                if all(job.answer.done() for job in jobs):
                    break
        except Exception as error:  # such as no memory for this batch; the next may fit
            for job in jobs:
                if not job.answer.done():
                    job.answer.set_exception(error)


def _report(job: _Job, readers: list[ReplyReader]) -> None:
    choices = [choice for reader in readers for choice in reader.choices][: job.choices]
    job.answer.so_far = Completion(choices, len(job.prompt), sum(reader.length for reader in readers))
    if job.answer.abandoned or all(choice.finish_reason for choice in choices):
        job.answer.set_result(job.answer.so_far)
    else:
        job.answer.on_progress()
