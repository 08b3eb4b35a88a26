"""The package's shape: which way imports point, and which names users may rely on."""

import ast
import dataclasses
import inspect
from pathlib import Path

import pytest

import vpo_jax
from vpo_jax import kernels
from vpo_jax.cli.commands import COMMANDS
from vpo_jax.studies.run import STUDIES
from vpo_jax.tasks.registry import TASKS
from vpo_jax.training.methods import METHODS

PACKAGE = Path(vpo_jax.__file__).parent
LISTED = Path(__file__).with_name("public_interface.txt")
# A part may import those on later lines.
LAYERS = """
cli
studies
search
serving
run
evaluation
training
rollouts
sampling
model
tasks verify
data
kernels
cache files settings user_file
errors types
"""
DEPTH = {part: depth for depth, line in enumerate(LAYERS.strip().splitlines()) for part in line.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = path.relative_to(PACKAGE.parent).parts[: -node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*start, *module, alias.name] for alias in node.names)


@pytest.mark.parametrize("part", DEPTH)
def test_imports_point_one_way(part):
    paths = [*PACKAGE.glob(f"{part}/**/*.py"), *PACKAGE.glob(f"{part}.py")]
    assert paths
    for path in paths:
        for first, *rest in imports(path):
            if first == "vpo_jax" and rest and rest[0] != part:
                assert DEPTH[rest[0]] > DEPTH[part], f"{path} imports {rest[0]}"
            assert first != "absl" or part == "cli", f"{path} imports absl"
            assert first not in ("jax", "flax") or part != "tasks", f"{path} imports {first}"


def test_every_part_has_a_layer():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("[!_]*.py")} == set(DEPTH)


def signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # an exception
        return ""
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def fields(prefix, *kinds):
    public = (field for kind in kinds for field in dataclasses.fields(kind) if field.init and field.name[0] != "_")
    return [prefix + x.name + ("" if x.default is dataclasses.MISSING else f"={x.default!r}") for x in public]


def interface():
    """A line for each thing that a user's program can depend on."""
    lines = [f"kernels.{name}{signature(getattr(kernels, name))}" for name in kernels.__all__]
    for name in vpo_jax.__all__:
        value = getattr(vpo_jax, name)
        lines += fields(f"{name}.", value) if name.endswith("Config") else [f"{name}{signature(value)}"]
    for name, command in COMMANDS.items():
        configs = [kind for kind in command.flags if kind.__name__ in vpo_jax.__all__]
        lines += [f"vpo {name} takes each field of {kind.__name__} as a flag" for kind in configs]
        lines += fields(f"vpo {name} --", *(kind for kind in command.flags if kind not in configs))
    for name in TASKS:
        lines += fields(f"task {name}: ", vpo_jax.task_class(name))
    return [*lines, *(f"method {name}" for name in METHODS), *(f"study {name}" for name in STUDIES)]


def test_the_public_names_and_flags_are_those_listed():
    listed, found = set(LISTED.read_text(encoding="utf-8").splitlines()), set(interface())
    assert not listed - found, "Released names are kept for good. A line may only gain optional arguments."
    assert not found - listed, f"If these are to be public for good, add them to {LISTED.name}."
