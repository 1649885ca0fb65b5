"""Calls the methods of an object in another process, which cannot outlive this one."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

_SECONDS_TO_CLEAN_UP = 10  # Workers that are killed at once leave their shared memory behind.
_SECONDS_TO_EXIT = 30
# This leads the process group, and ends it when its input closes: also, therefore, if the parent is killed.
_GUARD = f"trap '' TERM; read _; kill 0; sleep {_SECONDS_TO_CLEAN_UP}; kill -9 0"
_EXCEPTION = re.compile(r"\b[\w.]*(?:Error|Exception): \S.*")


class Process:
    """Runs a command that ends in `answer_calls`, with its output in `log`.

    If a call raises, the process dies, or no answer comes within `timeout` seconds, `failed` gets the cause.
    """

    def __init__(
        self,
        command: list[str],
        environment: dict[str, str],
        log: Path,
        timeout: float,
        failed: Callable[[str], None],
    ) -> None:
        self.log, self._timeout, self._failed = log, timeout, failed
        self.pending: deque[Callable[[Any], None]] = deque()
        self.connection, theirs = multiprocessing.Pipe()
        with theirs, log.open("wb") as output:
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                process_group=0,
            )
            self._child = subprocess.Popen(
                [*command, str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
            )

    def call(self, method: str, *arguments: object, then: Callable[[Any], None] = lambda _: None) -> None:
        """Queue a call, whose result `settle` will give to `then`. A stopped process takes no calls."""
        if self.connection.closed:
            return
        if not self.pending:
            self._deadline = time.monotonic() + self._timeout
        self.pending.append(then)
        with suppress(ConnectionError):  # `poll` will find out why.
            self.connection.send((method, arguments))

    def poll(self) -> None:
        if (reply := self._receive()) is None:
            return
        succeeded, value = reply
        if succeeded:
            self._deadline = time.monotonic() + self._timeout
            self.pending.popleft()(value)
        else:
            self.stop()
            self._failed(value)

    def stop(self) -> None:
        """Begin to end the process, and all that it has started."""
        self.pending.clear()
        self.connection.close()
        if self._guard.stdin:
            self._guard.stdin.close()

    def join(self) -> None:
        """End them all, and wait until they have given back their memory."""
        self.stop()
        if self._guard.returncode is not None:
            return
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        while _has_followers(self._guard.pid) and time.monotonic() < deadline:
            time.sleep(0.1)
        with suppress(ProcessLookupError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.wait()
        self._child.wait()

    def _receive(self) -> tuple[bool, Any] | None:
        has_ended = self._child.poll() is not None  # Its own children may hold the connection open.
        if self.connection.poll():
            try:
                reply: tuple[bool, Any] = self.connection.recv()
            except (EOFError, OSError):
                return False, self._cause_of_death()
            return reply if reply[0] else (False, self._with_first_error(reply[1]))
        if has_ended:
            return False, self._cause_of_death()
        if time.monotonic() > self._deadline:
            return False, f"it gave no answer in {self._timeout:g} s"
        return None

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_SECONDS_TO_EXIT)
        status = self._child.returncode or 0
        how = (
            f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        )
        return self._with_first_error(f"it {how}")

    def _with_first_error(self, cause: str) -> str:
        """When a worker fails, the engine says only that it has."""
        lines = self.log.read_text(errors="replace").splitlines()
        found = (
            _EXCEPTION.search(line) for line in lines if not re.search(r"\b(WARNING|INFO|DEBUG)\b", line)
        )
        first = next((match[0] for match in found if match), "")
        return cause if first.partition(": ")[2] in cause else f"{cause} (first error in its log: {first})"


def settle(processes: Iterable[Process]) -> None:
    """Wait until every call has been answered or has failed, including those that the answers lead to."""
    processes = list(processes)
    while busy := [process for process in processes if process.pending]:
        wait([process.connection for process in busy], timeout=0.5)
        for process in busy:
            if process.pending:  # Another's failure may have stopped it.
                process.poll()


def answer_calls(target: object) -> None:
    """Be the other end of a `Process`."""
    connection = Connection(int(sys.argv[-1]))
    os.set_inheritable(connection.fileno(), False)
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                reply = True, getattr(target, method)(*arguments)
            except Exception as error:
                traceback.print_exc()
                reply = False, f"{type(error).__name__}: {str(error).strip()}"
            connection.send(reply)


def _has_followers(leader: int) -> bool:
    """Say whether the leader's group has a live process, besides the leader and its own children."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            state, parent, group, *_ = path.read_text().rpartition(")")[2].split()
            if int(group) == leader and state != "Z" and leader not in (int(path.parent.name), int(parent)):
                return True
    return False
