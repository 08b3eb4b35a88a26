"""`vpo COMMAND`: parses, runs, and turns a user's mistake into one message."""

import logging
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import absl.logging

import vpo_jax
from vpo_jax.cli import flags
from vpo_jax.cli.commands import COMMANDS
from vpo_jax.errors import UserError, check_choice

_HELP = {"-h", "-help", "--help", "--helpshort", "--helpfull", "help"}
_LESS_MEMORY = (
    "The device is out of memory. Lower --cache_tokens or --micro_batch_tokens, or pass --remat=layer, "
    "--dtype=bfloat16 or --lora_rank=16. `vpo train --dry_run` shows what each part needs."
)


def main(argv: Sequence[str]) -> int:
    """Runs a command line, less the program's name, and returns its exit status."""
    try:
        _dispatch(argv)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print(f"vpo: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except RuntimeError as error:
        if not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        print(f"vpo: {str(error).splitlines()[0]}\n{_LESS_MEMORY}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print(f"vpo: {str(stop) or 'Interrupted.'}", file=sys.stderr)
        return 128 + getattr(stop, "number", 2)
    return 0


def run(argv: Sequence[str] | None = None) -> NoReturn:
    """The program's entry point."""
    logger = logging.getLogger("vpo_jax")
    logger.addHandler(_AboveTheBar())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Each thread of Orbax and TensorStore would print a traceback for a failed save, which one message explains.
    absl.logging.get_absl_logger().addFilter(lambda x: x.levelno < logging.ERROR or "orbax" not in x.pathname)
    sys.unraisablehook = lambda x: str(x.exc_value) == "Event loop is closed" or sys.__unraisablehook__(x)
    try:
        status = main(sys.argv[1:] if argv is None else argv)
    except Exception:
        traceback.print_exc()
        status = 1
    if 0 < status < 128 and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        sys.stderr.flush()
        os._exit(status)  # An orderly exit would wait for the other hosts, which are waiting for this one.
    sys.exit(status)


def _dispatch(argv: Sequence[str]) -> None:
    if not argv or argv[0] in _HELP:
        lines = "\n".join(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items())
        return print(f"Usage: vpo COMMAND [--flag=value ...]\n\n{lines}\n\n`vpo COMMAND --help` lists its flags.")
    if argv[0] == "--version":
        return print(vpo_jax.__version__)
    name, *rest = argv
    check_choice("command", name, COMMANDS)
    command = COMMANDS[name]
    if (_HELP - {"help"}) & set(rest):
        usage = " ".join(filter(None, ["Usage: vpo", name, command.arguments, "[--flag=value ...] [--flagfile=FILE]"]))
        return print(f"{usage}\n\n{command.summary}\n\n{flags.describe(command.flags)}")
    configs, arguments = flags.parse(name, command.flags, rest)
    if arguments and not command.arguments:
        raise UserError(f"Unexpected argument {arguments[0]!r}. Write flags as --name=value.")
    command.run(*configs, *(rest if command.echoes else arguments))


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        import tqdm

        tqdm.tqdm.write("Warning: " * (record.levelno >= logging.WARNING) + record.getMessage(), file=sys.stderr)
