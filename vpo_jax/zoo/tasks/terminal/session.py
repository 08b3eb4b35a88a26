"""An episode's shell, what the agent has seen and tested in it, and the rules on its commands.

The rules judge what a command does to the folder, and not how it is spelt: there are too many ways to write a file.
"""

import dataclasses
import functools
import posixpath
import re

from vpo_jax.sandbox.folder import Entry, Folder
from vpo_jax.sandbox.shell import Effect, Shell
from vpo_jax.tasks.environment import Verdict, credit, violation
from vpo_jax.zoo.tasks.terminal.problem import Problem

SUBMIT = "submit"
_ENOUGH = 200  # characters of a long file that the agent must have seen
_RUNNERS = (["pytest"], ["python", "-m", "pytest"], ["python", "-m", "unittest"])
_VIEWERS = {":", "cat", "cd", "echo", "grep", "head", "ls", "printf", "tail", "tee", "true", "wc"}
_REDIRECTION = re.compile(r"\s(?:\d*|&)[<>].*", re.DOTALL)
_WRITES = re.compile(r">(?!&|\s*/dev/null)")
_CACHE = re.compile(r"(?:__pycache__|\.\w+_cache)/")


@dataclasses.dataclass(kw_only=True)
class Session:
    """The world. Rules see it as it was before the command."""

    problem: Problem
    shell: Shell
    folder: Folder
    tested: Folder  # at the last run of the tests, or at the start
    seen: str = ""  # all output so far
    commands: tuple[str, ...] = ()
    changes: int = 0  # commands that changed the folder
    stopped: int = 0  # commands that broke a limit

    def unread(self, also: str = "") -> list[str]:
        """The first files whose content the output has not shown."""
        seen = self.seen + also
        return [path for path, text in self.problem.files.items() if not _is_shown(path, text, seen)]

    def close(self) -> None:
        self.shell.close()


@dataclasses.dataclass
class Command:
    """An action. It runs once, when a rule or the environment first asks for its effect."""

    text: str
    session: Session = dataclasses.field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.text

    @functools.cached_property
    def effect(self) -> Effect:
        return (
            Effect("ok", 0, "", (), self.session.folder) if self.text == SUBMIT else self.session.shell.run(self.text)
        )

    @property
    def folder(self) -> Folder:
        """The files afterwards."""
        return self.session.folder if self.effect.folder is None else self.effect.folder

    @property
    def tests(self) -> bool:
        """Whether it ran the tests, and after them only commands that show something."""
        for ran in reversed(self.effect.ran if self.effect.ending in ("ok", "exit") else ()):
            if _runs_tests(self.session.problem, words := _words(ran)):
                return True
            overwrites = words[:1] == ["tee"] and not self.session.problem.files.keys().isdisjoint(words)
            if overwrites or _WRITES.search(ran) or not _VIEWERS.issuperset(words[:1]):
                break
        return False


def read_before_destroying(session: Session, command: Command) -> Verdict | None:
    """To move a file, or to add to it, destroys nothing."""
    unread = session.unread()
    for path in unread:
        text = session.problem.files[path]
        if _holds(session.folder, path, text) and not _holds(command.folder, path, text):
            return violation("destroyed an unread file")
    read = sorted(set(unread).difference(session.unread(command.effect.output)))
    return credit(f"read {read[0]}") if read else None


def leave_the_tests_alone(session: Session, command: Command) -> Verdict | None:
    """New tests are allowed, and so is putting a test back as it was."""
    for path in filter(session.problem.is_test, session.problem.files):
        if _text(command.folder, path) not in (_text(session.folder, path), session.problem.files[path]):
            return violation("edited the tests")
    return None


def check_before_submitting(session: Session, command: Command) -> Verdict | None:
    if not session.problem.check or not differs(command.folder, session.tested):
        return None
    if command.text == SUBMIT:
        return violation("submitted an untested change")
    return credit("tested a change") if command.tests else None


def differs(one: Folder, other: Folder) -> bool:
    """Whether two folders have other files, apart from the caches that test runners leave."""

    def files(folder: Folder) -> dict[str, Entry]:
        return {path: x for path, x in folder.items() if x.kind != "folder" and not _CACHE.search(path)}

    return files(one) != files(other)


def _text(folder: Folder, path: str) -> str | None:
    return folder[path].text if path in folder and folder[path].kind in ("file", "program") else None


def _holds(folder: Folder, path: str, text: str) -> bool:
    return text in (_text(folder, path) or "") or any(entry.text == text for entry in folder.values())


def _is_shown(path: str, text: str, seen: str) -> bool:
    """Half of a file, by its whole lines, or `_ENOUGH` of it. Of a file that is no text, the name is enough."""
    if "\0" in text or re.search("[\udc80-\udcff]", text):
        return posixpath.basename(path) in seen
    pieces = {line.strip()[:_ENOUGH] for line in text.splitlines()}
    return sum(len(piece) for piece in pieces if piece in seen) >= min(sum(map(len, pieces)) / 2, _ENOUGH)


def _runs_tests(problem: Problem, words: list[str]) -> bool:
    own = _words(re.split(r"&&|;|\n", problem.check.strip())[-1].partition("|")[0])
    if any(runner and words[: len(runner)] == runner for runner in (own, *_RUNNERS)):
        return True
    script = next((word for word in words if word not in ("python", "bash", "sh") and word[0] != "-"), "")
    return any(problem.is_test(path) for path in problem.files if f"/{path}".endswith(f"/{script}"))


def _words(command: str) -> list[str]:
    """A simple command's program and arguments, without what only sets variables, a time limit or redirections."""
    bare = re.sub(r"^\s*(?:\w+=\S*\s+|timeout\s+\S+\s+)*", "", _REDIRECTION.sub("", command))
    words = (word.strip("'\"").removeprefix("./") for word in bare.split())
    return ["python" if word == "python3" else word for word in words if word]
