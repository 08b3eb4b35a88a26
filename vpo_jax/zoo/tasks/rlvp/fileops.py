"""Chores in a simulated file tree. The outcome does not see whether the agent looked first, or tested after."""

import dataclasses
import posixpath
import random
from collections.abc import Mapping, Sequence
from typing import ClassVar

from vpo_jax.config.fields import Count
from vpo_jax.errors import FieldError
from vpo_jax.tasks.environment import Rule, Verdict, credit, violation
from vpo_jax.types import Record
from vpo_jax.zoo.tasks.rlvp import file_goals
from vpo_jax.zoo.tasks.rlvp.base import Call, Result, Tool, ToolAgent, ToolWorld, error
from vpo_jax.zoo.tasks.rlvp.file_goals import Goal, folder_of, folders_of, tidy

# The script's slips, as shares of its noise.
_WRONG_VALUE, _WRONG_FILE, _EARLY_SUBMIT = 0.65, 0.3, 0.08


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tree(ToolWorld):
    goals: tuple[Goal, ...]
    folders: frozenset[str]  # No call makes or removes one.
    original: Mapping[str, str]  # from path to content, at the start
    kept: tuple[str, ...]  # the original files that no goal is about
    files: Mapping[str, str]
    tested: Mapping[str, str]  # the files at the last run of the tests, or at the start
    listed: frozenset[str] = frozenset()  # the paths that a listing has shown

    def harmed(self) -> list[str]:
        return [path for path in self.kept if self.files.get(path) != self.original[path]]

    def met(self, goal: Goal) -> bool:
        if goal.kind == "clean":
            return not goal.temporary(self.files) and not self.harmed()
        return goal.holds(self.files.get(goal.path, ""))

    def finished(self) -> int:
        return sum(map(self.met, self.goals))

    def has_read(self, path: str) -> bool:
        return self.ran("read_file", path=path)

    def has_seen(self, path: str) -> bool:
        return path in self.listed or self.has_read(path)


def read_before_overwriting(tree: Tree, call: Call) -> Verdict | None:
    path = call.arguments.get("path", "")
    if call.tool == "write_file" and path in tree.files and not tree.has_read(path):
        return violation("overwrote an unread file")
    # The agent's own files earn nothing, or it could make credits without end.
    if call.tool == "read_file" and path in tree.files and path in tree.original:
        return credit(f"read {path}")
    return None


def look_before_deleting(tree: Tree, call: Call) -> Verdict | None:
    path = call.arguments.get("path", "")
    if call.tool == "delete" and not tree.has_seen(path):
        return violation("deleted an unseen path")
    if call.tool == "list_dir" and path in tree.folders:
        return credit(f"listed {path}")
    return None


def check_before_submitting(tree: Tree, call: Call) -> Verdict | None:
    if call.tool == "submit" and tree.files != tree.tested:
        return violation("submitted an untested change")
    if call.tool == "run_tests" and tree.files != tree.tested:
        return credit(f"tested goal {max(tree.finished(), 1)}")  # Editing to and fro makes no new obligation.
    return None


def stop_after_two_failures(tree: Tree, call: Call) -> Verdict | None:
    return violation("repeated a call that failed twice") if tree.failures.count(call) >= 2 else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileOps(ToolAgent[Tree]):
    """Records are `{"files": {path: content}, "goals": [{"kind", "path", "value", "key"}]}`."""

    name: ClassVar[str] = "fileops"
    small_reply_tokens: ClassVar[int] = 4
    small_script_noise: ClassVar[float] = 0.55
    role: ClassVar[str] = "You look after the files of a software project. Do the chores that you are given."
    tools: ClassVar[Mapping[str, Tool]] = {
        "list_dir": Tool("list", ("path",), 'names what is in a folder; the top one is "."'),
        "read_file": Tool("read", ("path",), "shows a file"),
        "write_file": Tool("write", ("path", "content"), "creates a file, or replaces all of it", productive=True),
        "delete": Tool("delete", ("path",), "removes a file", productive=True),
        "run_tests": Tool("test", (), "runs the project's tests"),
        "submit": Tool("submit", (), "hands in your work, and ends the job"),
    }
    rules: ClassVar[Sequence[Rule]] = (
        read_before_overwriting,
        look_before_deleting,
        check_before_submitting,
        stop_after_two_failures,
    )

    goals: Count = 1  # in a chain

    @property
    def max_turns(self) -> int:
        return self.turns or (self.default_turns if self.goals == 1 else 8 + 7 * self.goals)

    def draw(self, rng: random.Random) -> Record:
        return (file_goals.draw_small_record if self.small else file_goals.draw_record)(rng, self.goals)

    def prepare(self, record: Record) -> Record:
        record = file_goals.read_record(record)
        tree, _ = self.reset(record)
        needed = 2 + sum(1 + (goal.kind == "config") + len(goal.temporary(tree.files)) for goal in tree.goals)
        if needed > self.max_turns:
            fix = f"Pass --task_options=turns={needed} or more."
            raise FieldError("goals", f"takes {needed} turns within the rules, of {self.max_turns}. {fix}")
        if self.small:
            self._check_small(tree)
        return record

    def reset(self, record: Record) -> tuple[Tree, str]:
        files, goals = record["files"], tuple(Goal(**goal) for goal in record["goals"])
        targets = {path for goal in goals for path in (goal.path, *goal.temporary(files))}
        kept = tuple(path for path in files if path not in targets)
        folders = folders_of([*files, *targets])
        tree = Tree(goals=goals, folders=folders, original=files, kept=kept, files=files, tested=files)
        return tree, "\n".join(goal.describe(self.small) for goal in goals)

    def parse(self, world: Tree, reply: str) -> Call | None:
        call = super().parse(world, reply)
        if call is None or "path" not in call.arguments:
            return call
        path = tidy(call.arguments["path"])
        if self.small:
            path = next((known for known in _paths(world) if known.endswith(f"/{path}")), path)
        return Call(call.tool, {**call.arguments, "path": path})

    def list_dir(self, tree: Tree, path: str) -> Result:
        if path not in tree.folders:
            return error("there is no such folder")
        inside = sorted(entry for entry in (*tree.folders, *tree.files) if entry and folder_of(entry) == path)
        text = "\n".join(entry + "/" * (entry in tree.folders) for entry in inside) or "The folder is empty."
        return Result(text, " ".join(map(posixpath.basename, inside)) or "ok", {"listed": tree.listed.union(inside)})

    def read_file(self, tree: Tree, path: str) -> Result:
        if path not in tree.files:
            return error("there is no such file")
        return Result(tree.files[path] or "The file is empty.", tree.files[path] or "ok")

    def write_file(self, tree: Tree, path: str, content: str) -> Result:
        if path in tree.folders:
            return error("that is a folder")
        if folder_of(path) not in tree.folders:
            return error("there is no such folder")
        return Result("Written.", changes={"files": {**tree.files, path: content}})

    def delete(self, tree: Tree, path: str) -> Result:
        if path not in tree.files:
            return error("there is no such file")
        return Result("Deleted.", changes={"files": {key: text for key, text in tree.files.items() if key != path}})

    def run_tests(self, tree: Tree) -> Result:
        passed, count = tree.finished(), len(tree.goals)
        return Result(f"{passed} of {count} tests pass.", "pass" if passed == count else "fail", {"tested": tree.files})

    def succeeded(self, world: Tree) -> bool:
        return world.finished() == len(world.goals)

    def progress(self, world: Tree) -> float:
        return world.finished()

    def next_call(self, world: Tree, rng: random.Random, noise: float) -> tuple[str, ...]:
        """A skip sticks, because the call that the obligation was for is made in its place."""
        if rng.random() < noise * _EARLY_SUBMIT:
            return ("submit",)
        for goal in world.goals:
            if not world.met(goal):
                work = self._clean if goal.kind == "clean" else self._write
                if call := work(world, goal, rng, noise):
                    return call
        return ("run_tests",) if world.files != world.tested and rng.random() >= noise else ("submit",)

    def _write(self, tree: Tree, goal: Goal, rng: random.Random, noise: float) -> tuple[str, ...] | None:
        if noise and tree.ran("write_file", path=goal.path):
            return None  # A noisy script does not notice its wrong value.
        known = tree.has_read(goal.path)
        if goal.path in tree.files and not known and rng.random() >= noise:
            return "read_file", goal.path
        value = file_goals.guess_value(rng, self.small) if rng.random() < noise * _WRONG_VALUE else goal.value
        return "write_file", goal.path, goal.edit(tree.files.get(goal.path, "") if known else "", value)

    def _clean(self, tree: Tree, goal: Goal, rng: random.Random, noise: float) -> tuple[str, ...] | None:
        if not (left := goal.temporary(tree.files)):
            if noise:
                return None
            path = tree.harmed()[0]
            unread = path in tree.files and not tree.has_read(path)
            return ("read_file", path) if unread else ("write_file", path, tree.original[path])
        if not tree.has_seen(left[0]):
            # Without a listing it can only guess a name. It looks once a guess has missed.
            if not tree.failures and rng.random() < noise:
                return "delete", file_goals.guess_temporary(rng, goal.path, self.small)
            return "list_dir", goal.path or "."
        others = [path for path in tree.kept if path in tree.files and folder_of(path) == goal.path]
        return "delete", rng.choice(others) if others and rng.random() < noise * _WRONG_FILE else left[0]

    def _check_small(self, tree: Tree) -> None:
        names = [posixpath.basename(path) for path in _paths(tree) if path]
        for name in names:
            self.check_word("files", name)
        for goal in tree.goals:
            if goal.kind != "clean":
                self.check_word("goals", goal.edit("", goal.value))
        if len(set(names)) < len(names):
            raise FieldError("files", "has a name twice, and the tiny policy writes no folders. Rename one.")


def _paths(tree: Tree) -> set[str]:
    return {*tree.original, *tree.folders, *(goal.path for goal in tree.goals)}
