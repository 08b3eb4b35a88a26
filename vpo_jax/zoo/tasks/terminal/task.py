"""The task `terminal`. The outcome does not see whether the agent read first, left the tests alone, or ran them."""

import dataclasses
import random
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

from vpo_jax.config.fields import Count, Range, Seconds
from vpo_jax.errors import UserError
from vpo_jax.sandbox.folder import Folder
from vpo_jax.sandbox.runner import GRACE_SECONDS, START_SECONDS, Limits
from vpo_jax.sandbox.shell import Effect, Shell, shell_jail
from vpo_jax.tasks.environment import Move, Rule
from vpo_jax.tasks.live import LiveEnvironment
from vpo_jax.tasks.parsing import after_reasoning, fenced_blocks, last_element
from vpo_jax.types import Record, Split
from vpo_jax.zoo.tasks.terminal import repairs, session
from vpo_jax.zoo.tasks.terminal.problem import Problem, read_problem
from vpo_jax.zoo.tasks.terminal.session import SUBMIT, Command, Session

_FORMAT = f"Write one shell command in each reply, like this: <action>ls</action>\nTo finish: <action>{SUBMIT}</action>"
_MAX_OUTPUT = 16 << 20  # bytes that a command may print, or write to one file
_MAX_LISTED = 40


@dataclasses.dataclass(frozen=True, kw_only=True)
class Terminal(LiveEnvironment):
    """Records are `{"instruction", "files", "test"}`, and may have hidden tests and a solution."""

    name: ClassVar[str] = "terminal"
    growing_chat: ClassVar[bool] = True
    rules: ClassVar[Sequence[Rule]] = (
        session.read_before_destroying,
        session.leave_the_tests_alone,
        session.check_before_submitting,
    )

    seconds: Seconds = 10.0  # for each command, and for the hidden tests
    memory_mb: Annotated[int, Range(64)] = 2048  # for each command
    output_bytes: Count = 4000  # of a command's output that the agent sees
    train_size: Count = 2000
    test_size: Count = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.small:
            raise UserError("The tiny policy writes whole words, and no shell commands. Use a pretrained model.")
        shell_jail()

    @property
    def deadline(self) -> float:
        return 2 * (START_SECONDS + self.seconds + GRACE_SECONDS)

    def records(self, split: Split) -> Sequence[Record]:
        return repairs.draw_records(split, self.test_size if split == "test" else self.train_size)

    def prepare(self, record: Record) -> Record:
        return read_problem(record)

    def notices_on(self, records: Sequence[Record]) -> list[str]:
        if not (count := sum(not record["expect"] for record in records)):
            return []
        return [
            f"{count} of {len(records)} problems are graded by an exit status alone, which the agent's code can fake "
            'by exiting early. Give them an `expect`: text that the tests print only on a pass, as in "3 passed".'
        ]

    def instructions(self, record: Record) -> str:
        role = "You work on a software project through a bash shell, which has no network and no editor."
        return f"{role}\n{_FORMAT}\nYou have {self.max_turns} replies."

    def opening(self, record: Record) -> str:
        paths = sorted(record["files"])
        listed = ", ".join(paths[:_MAX_LISTED]) + f" and {len(paths) - _MAX_LISTED} more" * (len(paths) > _MAX_LISTED)
        check = f"\nThe command that runs the project's tests: {record['check']}" if record["check"] else ""
        return f"{record['instruction']}\n\nThe files: {listed or 'none'}{check}"

    def reset(self, record: Record) -> tuple[Session, str]:
        problem, opening = Problem.of(record), self.opening(record)
        folder = problem.folder()
        shell = self._shell(folder, self.output_bytes)
        return Session(problem=problem, shell=shell, folder=folder, tested=folder), opening

    def parse(self, world: Session, reply: str) -> Command | None:
        """The last `<action>` element, or else the last block of shell code."""
        final = after_reasoning(reply)
        blocks = [code for language, code in fenced_blocks(final) if language in ("bash", "sh", "shell")]
        text = last_element(final, "action") or "".join(blocks[-1:]).strip()
        return Command(text, world) if text and "\0" not in text else None

    def refuse(self, world: Session) -> Move:
        return Move(world, f"That reply has no command. {_FORMAT}")

    def act(self, world: Session, action: Command) -> Move:
        if action.text == SUBMIT:
            return Move(world, done=True, success=self._passes(world.problem, world.folder))
        effect = action.effect
        world.commands += (action.text,)
        world.stopped += effect.ending not in ("ok", "exit") or effect.folder is None
        if effect.folder is None:
            return Move(world, done=True)
        world.changes += session.differs(world.folder, effect.folder)
        world.tested = effect.folder if action.tests else world.tested
        world.folder, world.seen = effect.folder, f"{world.seen}\n{effect.output}"
        return Move(world, self._describe(effect))

    def figures(self, world: Session) -> Mapping[str, float]:
        return {"productive_actions": world.changes, "stopped_commands": world.stopped}

    def script(self, world: Session, rng: random.Random, noise: float) -> str | None:
        """The record's solution, then its tests. With noise it skips commands, and does not come back to them."""
        if not (plan := list(world.problem.solution)):
            return None
        plan += [world.problem.check] if world.problem.check not in ("", plan[-1]) else []
        for command in world.commands:
            plan = plan[plan.index(command) + 1 :] if command in plan else plan
        return f"<action>{next((command for command in plan if rng.random() >= noise), SUBMIT)}</action>"

    @property
    def _limits(self) -> Limits:
        return Limits(self.seconds, self.memory_mb << 20, _MAX_OUTPUT)

    def _shell(self, folder: Folder, shown: int) -> Shell:
        return Shell(folder, self._limits, shown=shown)

    def _passes(self, problem: Problem, submitted: Folder) -> bool:
        """In a new sandbox, out of reach of the agent's shell and processes. `expect` never enters it."""
        with self._shell(problem.to_grade(submitted), _MAX_OUTPUT) as shell:
            effect = shell.run(problem.test)
        return effect.ending in ("ok", "exit") and effect.status == 0 and problem.expect in effect.output

    def _describe(self, effect: Effect) -> str:
        if effect.ending == "ok":
            note = f"[exit status {effect.status}]" if effect.status or not effect.output.strip() else ""
        elif effect.ending == "exit":
            note = f"[The shell exited with status {effect.status}. A new one is ready.]"
        else:
            note = f"[The command {self._limits.describe(effect.ending)}, and was killed. A new shell is ready.]"
        return "\n".join(filter(None, (effect.output.rstrip(), note)))
