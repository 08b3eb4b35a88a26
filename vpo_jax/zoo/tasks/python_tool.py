"""A tool that runs the model's Python in the sandbox."""

import dataclasses
from collections.abc import Callable

from vpo_jax.config.fields import Checked, Count, Positive
from vpo_jax.sandbox.choice import UNCONTAINED, choose_jail
from vpo_jax.sandbox.runner import Limits, Sandbox
from vpo_jax.tasks.adapters.toolbox import ToolError

_OUTPUT_BYTES = 1 << 20
# Runs in the sandbox, with the code on its standard input. As in a notebook, a last expression is shown.
_CELL = """
import ast, os, sys
sys.stderr = sys.stdout
sys.stdout.reconfigure(line_buffering=True)
try:
    body, names = ast.parse(sys.stdin.read(), "<code>").body, {"__name__": "__main__"}
    last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
    exec(compile(ast.Module(body, []), "<code>", "exec"), names)
    exec(compile(ast.Interactive(last), "<code>", "single"), names)
except MemoryError:
    raise
except Exception as error:
    import traceback
    lines = [x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == "<code>"]
    print(f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else ""), flush=True)
    os._exit(1)
"""


@dataclasses.dataclass(frozen=True)
class _Arguments(Checked):
    seconds: Positive
    memory_mb: Count
    uncontained: bool


def python_tool(*, seconds: float = 6.0, memory_mb: int = 2048, uncontained: bool = False) -> Callable[[str], str]:
    """A tool named `python` for `tool_task`. Each call runs in a fresh sandbox, and keeps no variable or file.

    The model gets what its code printed, and the value of a last expression.

    Args:
      seconds: the time for each call, by the clock.
      memory_mb: the memory for each call.
      uncontained: whether the code runs with your own access to files, processes and the network.
    """
    _Arguments(seconds, memory_mb, uncontained)
    limits = Limits(seconds, memory_mb << 20, _OUTPUT_BYTES)
    jail = choose_jail(uncontained=uncontained, opt_out="uncontained=True to python_tool")

    def python(code: str):  # type: ignore[no-untyped-def]  # A hint would lengthen every prompt.
        """Runs a new Python program, and gives its output."""
        with Sandbox(limits, jail) as sandbox:
            ending, printed = sandbox.run([_CELL], code.encode())
            output = printed.decode(errors="replace").rstrip()
            if ending == "ok":
                return output
            if ending == "error" and output:
                raise ToolError(output)
            raise ToolError(f"Your code {sandbox.fault}.\n{output}".rstrip(), timeout=ending == "time")

    if uncontained:
        vars(python)["notice"] = UNCONTAINED
    return python
