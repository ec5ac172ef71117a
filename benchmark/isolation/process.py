"""The caller's end of a process that runs a user's code. It needs no torch."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from eraselab.errors import BadInput
from eraselab.files import digest
from eraselab.isolation.channel import Channel, Closed
from eraselab.isolation.server import server
from eraselab.isolation.user_code import UserCode, pickled
from eraselab.registry import Choice


class Process:
    """It shares our working directory and environment, and prints and reads through us, as `breakpoint()` needs."""

    def __init__(self, on_cpu: bool = True) -> None:
        self._server = server(on_cpu)
        self.channel = Channel(self._server.connect(), self)
        pid = self.channel.call("enter", Path.cwd(), sys.path, dict(os.environ), sys.stderr.isatty())
        self._process = psutil.Process(pid)

    def write(self, stream: str, text: str) -> None:
        print(text, end="", file=getattr(sys, stream), flush=True)

    def read_line(self) -> str:
        try:
            return input() + "\n"
        except (EOFError, OSError):
            return ""

    def close(self) -> None:
        """Its memory is free when this returns."""
        with suppress(Closed):
            self.channel.tell("leave")
        self.channel.close()
        with suppress(psutil.NoSuchProcess):
            if psutil.wait_procs([self._process], timeout=2)[1]:  # it is still at work, and we were interrupted
                self._process.kill()
                psutil.wait_procs([self._process], timeout=10)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def read_method(method: Choice) -> UserCode:
    """Check a user's method and its options. A file is imported elsewhere, since importing it may change anything."""
    code = pickled(method, method.name)
    if callable(method.origin):
        code.options = method.loaded[1]
        return code
    with Process() as process:
        try:
            code.options, code.files = process.channel.call("read", code)
        except Closed as error:
            raise BadInput(f"cannot load the method {method.name}: {error}") from error
    code.digest = digest(sorted(code.file_digests().values()), code.options)
    return code
