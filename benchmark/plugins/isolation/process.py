"""The caller's end of a process that runs a user's code. It needs no torch."""

import logging
import os
import signal
import sys
from contextlib import suppress
from typing import Any, Self

import psutil

from eraselab.errors import BadInput
from eraselab.plugins.info import MethodInfo
from eraselab.plugins.isolation.channel import Channel, Closed
from eraselab.plugins.isolation.server import Server, server
from eraselab.plugins.isolation.surroundings import Surroundings
from eraselab.plugins.isolation.user_code import UserCode

PATIENCE = 10  # seconds for a process to end by itself


class Process:
    """It shares our working directory and environment, and prints and reads through us, as `breakpoint()` needs."""

    def __init__(self, started: Server) -> None:
        self._server = started
        self.channel = Channel(self._server.connect(), self)
        self._process = psutil.Process(self.channel.call("enter", Surroundings()))

    def write(self, stream: str, text: str) -> None:
        print(text, end="", file=getattr(sys, stream), flush=True)

    def log(self, record: logging.LogRecord) -> None:
        logging.getLogger(record.name).handle(record)

    def read_line(self) -> str:
        try:
            return input() + "\n"
        except (EOFError, OSError):
            return ""

    def close(self) -> None:
        """When this returns, its files are written, its memory is free, and any workers that it started are gone."""
        self.channel.close()
        psutil.wait_procs([self._process], timeout=0 if self.channel.interrupted else PATIENCE)
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL) if hasattr(os, "killpg") else self._process.kill()
        psutil.wait_procs([self._process], timeout=PATIENCE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def read_elsewhere(code: UserCode, name: str) -> tuple[dict[str, Any], MethodInfo, dict[str, bytes]]:
    """Import a user's method in another process. Returns its checked options, its description and its files."""
    with Process(server()) as process:
        try:
            return process.channel.call("read", code)
        except Closed as error:
            raise BadInput(f"cannot load the method {name}: {error}") from error
