"""Programming problems, with one reward dimension for each test. Answers run in `vpo_jax.sandbox`."""

import dataclasses
import random
import re
from collections.abc import Iterator, Sequence
from typing import ClassVar

from vpo_jax.config.fields import Count
from vpo_jax.errors import UserError
from vpo_jax.sandbox.runner import CHECK_PRELOAD, GRACE_SECONDS, START_SECONDS
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Message, Record, Review, Split
from vpo_jax.zoo.tasks.program import ProgramTask, defines, shorten
from vpo_jax.zoo.tasks.vpo.code_cases import MAX_TEST_BYTES, NoTestsError
from vpo_jax.zoo.tasks.vpo.code_outputs import same_output, same_result
from vpo_jax.zoo.tasks.vpo.code_records import prepare_record

_HUB_ID = "livecodebench/code_generation_lite"
_HUB_FILES = ("test.jsonl", "test2.jsonl", "test3.jsonl", "test4.jsonl", "test5.jsonl")  # its release 5
_FIRST_TEST_DATE = "2024-08-01"
_MAX_FAILURES = 3  # public tests that feedback shows
_READS_INPUT = re.compile(r"\b(?:input\(|stdin\b|open\(0|read\(0)")

# Contest answers, and LeetCode's starter code, take these names for granted.
_MODULES = "string re datetime collections heapq bisect copy math random statistics itertools functools operator typing"
_PRELUDE = "\n".join(
    [
        *(f"from {module} import *" for module in _MODULES.split()),
        f"import json, sys, {_MODULES.replace(' ', ', ')}",
        "from builtins import abs, pow",
        "sys.setrecursionlimit(50_000)",
    ]
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Code(ProgramTask):
    """A test scores 1 if the last block that holds a solution passes it. `code_records` has the formats."""

    name = "code"
    max_record_size: ClassVar[int] = MAX_TEST_BYTES  # LiveCodeBench keeps all of a problem's tests on its line.
    skippable: ClassVar[type[Exception]] = NoTestsError  # Such records are counted, and the others are used.

    max_tests: Count = 16  # the smallest are kept

    @property
    def deadline(self) -> float:
        """Enough for two rounds of tests: the reward's, and the public ones."""
        return 2 * (2 * START_SECONDS + (self.max_tests + 2) * (self.seconds + GRACE_SECONDS))

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return tuple(f"test_{number}" for number in range(1, len(record["tests"]) + 1))

    def prepare(self, record: Record) -> Record:
        return prepare_record(record, self.max_tests)

    def records(self, split: Split) -> Sequence[Record]:
        """LiveCodeBench, split by date. Its files are read directly, since `datasets` no longer runs its script."""
        records = (record for name in _HUB_FILES for record in read_records(self, _download(name)))
        return [record for record in records if (record["contest_date"] >= _FIRST_TEST_DATE) == (split == "test")]

    def prompt(self, record: Record) -> str | list[Message]:
        prompt: str | list[Message] = record["prompt"]
        return prompt

    def parse(self, record: Record, text: str) -> str | None:
        """The prompt's own stub is no answer, though it would pass a test that expects something false."""
        code = super().parse(record, text)
        return None if code and code.strip() == record.get("stub", "").strip() else code

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        return [float(fault is None) for fault in self._faults(record, answer)]

    def public(self, record: Record) -> Record | None:
        if not record["public_tests"]:
            return None
        shared = {key: record[key] for key in ("kind", "functions", "errors", "stub", "setup")}
        return {"tests": record["public_tests"], **shared}

    def review(self, public: Record, answer: str) -> Review:
        """Runs in a sandbox of its own, so an answer cannot keep a private input and show it here."""
        tests = public["tests"]
        results = zip(tests, self._faults(public, answer), strict=True)
        failed = [(test, fault) for test, fault in results if fault is not None]
        parts = [f"It passes {len(tests) - len(failed)} of {len(tests)} public tests."]
        parts += [f"{_show(test)}\nYour code {fault}" for test, fault in failed[:_MAX_FAILURES]]
        if len(failed) > _MAX_FAILURES:
            parts.append(f"Only the first {_MAX_FAILURES} failures are shown.")
        return Review(not failed, 1 - len(failed) / len(tests), "\n\n".join(parts))

    def example(self, record: Record, rng: random.Random) -> str | None:
        solution = record["solution"].replace("\r\n", "\n").strip()
        if not solution:
            return None
        reply = f"```python\n{solution}\n```"
        # Some of DeepCoder's come in their fence. One that lies in a string does not end ours.
        return reply if self.parse(record, reply) == solution or "```" not in solution else solution

    def _solves(self, record: Record, code: str) -> bool:
        if not record.get("functions"):
            return bool(_READS_INPUT.search(code))
        return defines(code, record["functions"]) or (bool(record["stub"]) and _is_body(code))

    def _faults(self, record: Record, answer: str) -> Iterator[str | None]:
        """For each test, what the answer did wrong; None if it passed."""
        return self._assertions(record, answer) if record["kind"] == "assert" else self._cases(record, answer)

    def _cases(self, record: Record, answer: str) -> Iterator[str | None]:
        longest = max(len(test["output"].encode()) for test in record["tests"])
        with self.sandbox(preload=_PRELUDE, expected_bytes=longest) as sandbox:
            for test in record["tests"]:
                if record["kind"] == "stdin":
                    verb, run = "printed", sandbox.run([_PRELUDE, answer], test["input"].encode())
                    right = run.ending == "ok" and same_output(run.output, test["output"].encode())
                else:
                    name = record["functions"][0]
                    verb, run = "returned", sandbox.call([_PRELUDE, answer], name, test["input"].encode())
                    accepted = (test[key] for key in ("output", "unwrapped") if key in test)
                    right = run.ending == "ok" and any(same_result(run.output, each) for each in accepted)
                yield None if right else shorten(sandbox.fault or _quote(verb, run.output))

    def _assertions(self, record: Record, answer: str) -> Iterator[str | None]:
        sources = [record["stub"] + answer] if _is_body(answer) else [record["stub"], answer]
        names, errors, setup = record["functions"], record["errors"], record["setup"]
        with self.sandbox(preload=CHECK_PRELOAD) as sandbox, self.sandbox(preload=CHECK_PRELOAD) as tester:
            for test in record["tests"]:
                passed = sandbox.check(sources, tester=tester, setup=setup, names=names, errors=errors, test=test)
                yield None if passed else shorten(sandbox.fault or tester.fault)


def _is_body(code: str) -> bool:
    """Whether code is indented, to continue a stub."""
    return next((line for line in code.split("\n") if line.strip() and line[0] != "#"), "")[:1].isspace()


def _quote(verb: str, output: bytes) -> str:
    return f"{verb}:\n{output.decode(errors='replace')}" if output.strip() else f"{verb} nothing"


def _show(test: str | Record) -> str:
    if isinstance(test, str):
        return f"Failed test:\n{shorten(test)}"
    return f"Failed input:\n{shorten(test['input'])}\nExpected:\n{shorten(test['output'])}"


def _download(name: str) -> str:
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(_HUB_ID, name, repo_type="dataset")
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        raise UserError(f"{_HUB_ID}: the hub did not give {name} ({error}). Pass --data=FILE.") from error
