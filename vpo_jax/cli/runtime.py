"""Process-wide set-up, which a command may do and a library must not."""

import dataclasses
import os
import sys

from vpo_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Hosts:
    """How the processes of one job find each other.

    Several hosts:
      distributed: Join the other hosts of this TPU pod or Slurm job.
      coordinator: Anywhere else, give HOST:PORT of process 0, together with the next two flags.
      num_processes: How many processes take part.
      process_id: This process's number, from 0.
    """

    distributed: bool = False
    coordinator: str = ""
    num_processes: int | None = None
    process_id: int | None = None


def start(hosts: Hosts | None = None) -> None:
    """Joins the other hosts, and turns on JAX's persistent compilation cache."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would say that torch is missing.
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to have both spellings.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")  # It would leave a quarter of a GPU unused.
    for name in () if sys.stderr.isatty() else ("HF_HUB", "HF_DATASETS"):
        os.environ.setdefault(f"{name}_DISABLE_PROGRESS_BARS", "1")  # They would fill a log with carriage returns.
    from vpo_jax.model import compile_cache, gpus

    if hosts is not None and hosts != Hosts():
        _join(hosts)
        gpus.divide_among_processes()
    compile_cache.set_up()


def _join(hosts: Hosts) -> None:
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM, on which a run saves.
    if hosts == Hosts(distributed=True):
        try:
            jax.distributed.initialize()
            return
        except ValueError as error:
            raise UserError(
                f"--distributed found no TPU pod or Slurm job ({error}). "
                "Elsewhere, pass --coordinator, --num_processes and --process_id."
            ) from error
    if not hosts.coordinator or hosts.process_id not in range(hosts.num_processes or 0):
        raise UserError("Pass --coordinator=HOST:PORT, --num_processes=N and a --process_id from 0 to N - 1 together.")
    loopback = hosts.coordinator.startswith(("127.", "localhost:", "[::1]"))
    jax.distributed.initialize(
        hosts.coordinator,
        hosts.num_processes,
        hosts.process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=hosts.coordinator if loopback else None,
    )
