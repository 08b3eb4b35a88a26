"""The package's shape: which way imports point, and which names users may rely on."""

import ast
import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vpo_jax
from vpo_jax import kernels
from vpo_jax.cli.commands import COMMANDS
from vpo_jax.cli.flags import flags_of
from vpo_jax.methods.base import METHODS
from vpo_jax.tasks.registry import TASKS
from vpo_jax.zoo.studies.run import STUDIES

PACKAGE = Path(vpo_jax.__file__).parent
LISTED = Path(__file__).with_name("public_interface.txt")
# Users get these from the library, and do not make them.
RECEIVED = "Candidate", "Episode", "Policy", "Problem", "Reply", "Rewards", "Setup", "Step", "Tokens", "Turn"
# A part may import those on later lines.
LAYERS = """
cli
zoo
hardware search
serving
training
evaluation
store
methods
rollouts
sampling
model
verify
tasks
sandbox
data
config
kernels
client credentials files progress_bar user_file
errors hosts types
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


def part_of(names):
    return "/".join(names[:2]) if "/".join(names[:2]) in DEPTH else names[0]


SOURCES = {path: part_of(path.relative_to(PACKAGE).with_suffix("").parts) for path in PACKAGE.rglob("[!_]*.py")}
PAPERS = [PACKAGE / "methods" / f"{module.rpartition('.')[2]}.py" for module in sorted(set(METHODS.values()))]


@pytest.mark.parametrize("part", DEPTH)
def test_imports_point_one_way(part):
    for path in (path for path in SOURCES if SOURCES[path] == part):
        for first, *rest in imports(path):
            if first == "vpo_jax" and rest and (other := part_of(rest)) != part and path not in PAPERS:
                assert DEPTH[other] > DEPTH[part], f"{path} imports {other}"
            assert first != "absl" or part == "cli", f"{path} imports absl"
            assert first not in ("jax", "flax") or not part.startswith("tasks"), f"{path} imports {first}"


def test_every_part_has_a_layer():
    assert set(SOURCES.values()) == set(DEPTH)


@pytest.mark.parametrize("path", PAPERS, ids=lambda path: path.stem)
def test_built_in_methods_use_only_public_names(path):
    for first, *rest in imports(path):
        if first == "vpo_jax" and ".".join([first, *rest[:-1]]) not in [*METHODS.values(), "vpo_jax.config.fields"]:
            assert rest == ["kernels"] or (len(rest) == 1 and rest[0] in vpo_jax.__all__), rest
    attributes = [x for x in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(x, ast.Attribute)]
    assert {node.attr for node in attributes if node.attr.startswith("_")} <= {"_replace"}
    assert {node.attr for node in attributes if ast.unparse(node.value) == "kernels"} <= set(kernels.__all__)


def test_any_stands_only_behind_the_named_aliases():
    assert [path.name for path in SOURCES if ["typing", "Any"] in imports(path)] == ["types.py"]


def test_importing_the_package_loads_no_array_library():
    script = "import sys, vpo_jax; vpo_jax.TrainConfig(), vpo_jax.Environment; print(*sys.modules)"
    assert not {"jax", "numpy"} & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_a_type_checker_sees_every_public_name(tmp_path):
    wrong = ["vpo_jax.trian", "vpo_jax.TrainConfig(stpes=1)", "vpo_jax.TrainConfig(steps='1')", "vpo_jax.train(1)"]
    right = ["vpo_jax.TrainConfig(optimizer=optax.sgd(0.1), callbacks=[print], task=vpo_jax.Environment)"]
    right += [f"vpo_jax.{name}" for name in [*vpo_jax.__all__, "kernels.group_normalize"]]
    (tmp_path / "user.py").write_text("\n".join(["import optax, vpo_jax", *wrong, *right]))
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    report = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True).stdout
    assert re.findall(r"user\.py:(\d+): error", report) == ["2", "3", "4", "5"], report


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
        if name.endswith("Config"):
            lines += fields(f"{name}.", value)
        elif name in RECEIVED:
            members = {*dir(value), *value.__annotations__} - set(dir(tuple) if issubclass(value, tuple) else ())
            lines += [f"{name}.{member}" for member in sorted(members - {"origin", "spec"}) if member[0] != "_"]
        else:
            lines.append(name if name == "Record" else f"{name}{signature(value)}")
    lines += [f"Trainer.{name}" for name in dir(vpo_jax.Trainer) if name[0] != "_"]
    for name, command in COMMANDS.items():
        configs = [kind for kind in command.flags if kind.__name__ in vpo_jax.__all__]
        lines += [f"vpo {name} takes each field of {kind.__name__} as a flag" for kind in configs]
        lines += fields(f"vpo {name} --", *(kind for kind in command.flags if kind not in configs))
    lines += [
        f"vpo train --{x}={flag.default!r}"
        for x, flag in flags_of(vpo_jax.TrainConfig).items()
        if "Options of" in flag.heading
    ]
    for name in TASKS:
        lines += fields(f"task {name}: ", vpo_jax.task_class(name))
    return [*lines, *(f"method {name}" for name in METHODS), *(f"study {name}" for name in STUDIES)]


def keeps(line, released):
    """Whether a line is the released one, or that with more arguments at its end, each with a default."""
    return line == released or bool(re.fullmatch(re.escape(released[:-1]) + r"(, \*)?(, \w+=[^,]+)+\)", line))


def test_the_public_names_and_flags_are_those_listed():
    listed, found = LISTED.read_text(encoding="utf-8").splitlines(), set(interface())
    lost = [released for released in listed if not any(keeps(line, released) for line in found)]
    assert not lost, "A released name may break only where users gain. Give the upgrade step in CHANGELOG.md."
    assert not found - set(listed), f"If these are to be public, add them to {LISTED.name}."


def test_make_quick_covers_every_package():
    listed = LISTED.with_name("quick.txt").read_text(encoding="utf-8").split()
    assert {path.split("/")[1] for path in listed} >= {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
