"""A process among others: whom it dies with, the signals that ask it to stop, and how it ends. Quick to import."""

import atexit
import ctypes
import os
import platform
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


def die_with_parent() -> None:
    """Or a rank whose launcher was killed would train on, holding its GPU and the run folder."""
    if platform.system() == "Linux":
        set_parent_death_signal = 1  # from prctl.h
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


@contextmanager
def ending_quickly() -> Iterator[None]:
    """After a success, Python ends its threads and runs its exit handlers, but does not spend seconds freeing torch."""
    succeeded = False

    def end() -> None:
        # Profilers of a GPU write their last records during the full exit.
        if succeeded and "torch" in sys.modules and not sys.modules["torch"].cuda.is_initialized():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    if "torch" not in sys.modules:  # handlers run in reverse, and torch's must not be left out
        atexit.register(end)
    yield
    succeeded = True


@ending_quickly()
def run_as_rank(module: str) -> None:
    """The `run` function of `module`, with the command line's config."""
    if "LOCAL_RANK" in os.environ:
        die_with_parent()  # before the imports, which take seconds
    if "SLURM_PROCID" in os.environ:
        signal.signal(signal.SIGUSR1, _out_of_time)
    from ..conf.entry import lazily, run_command

    try:
        run_command(lazily(module))
    except SystemExit as failure:
        if not isinstance(failure.code, str):
            raise
        # The rank has not left its groups, and their threads may abort an interpreter that is shutting down.
        with suppress(OSError):
            sys.stdout.flush()
        print(failure.code, file=sys.stderr, flush=True)
        os._exit(1)


def _out_of_time(_number: int, _frame: object) -> None:
    """Training handles this signal itself. To be requeued before that would only end in the same way."""
    print(
        "error: Slurm's time limit came before the first step. Raise --time, or run `shardline prepare`.",
        file=sys.stderr,
    )
    os._exit(1)


def discard_output() -> None:
    """Once its reader has gone. Otherwise Python fails on it again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def catching_stop_signals(then: Callable[[int], None] = lambda _: None) -> Iterator[list[int]]:
    """Gives the list of those that have arrived."""
    arrived: list[int] = []

    def handle(number: int, _frame: object) -> None:
        arrived.append(number)
        then(number)

    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    caught = [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and under_nohup)]
    before = {number: signal.signal(number, handle) for number in caught}
    try:
        yield arrived
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if handler is _out_of_time else handler)


def exit_code(signal_number: int) -> int:
    """As a shell reports it. Not 0, so that `shardline train && next` waits for a finished run."""
    return 128 + signal_number
