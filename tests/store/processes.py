"""Real `vpo` processes that start at once, as forks of one that has imported everything and run nothing."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.store.preloaded"])


class Vpo:
    """Runs commands in one process. It says "status N" after each but the last, and exits as that one does."""

    def __init__(self, *commands, devices=4, file_bytes=None):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        commands = [list(map(str, command)) for command in commands]
        self._process = _CONTEXT.Process(target=_run, args=(commands, self._log.name, devices, file_bytes))
        self._process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    @property
    def output(self):
        self._log.seek(0)
        return self._log.read()

    def wait_for(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert self._process.is_alive() and time.monotonic() < deadline, self.output
            time.sleep(0.002)

    def signal(self, number):
        """As a terminal or a scheduler does, to the whole group."""
        os.killpg(self._process.pid, number)

    def status(self):
        self._process.join(600)
        return self._process.exitcode


def _run(commands, log, devices, file_bytes):
    import resource

    import jax

    from vpo_jax.cli.main import main, run

    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    jax.config.update("jax_num_cpu_devices", devices)
    if file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
    for command in commands[:-1]:
        print("status", main(command), file=sys.stderr, flush=True)
    run(commands[-1])
