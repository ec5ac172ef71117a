"""Starts processes quickly: a server imports torch and diffusers once, and forks a clean copy of itself for each.

multiprocessing's own fork server would run the user's main script again in every process.
"""

import os
import secrets
import signal
import subprocess
import sys
import threading
from functools import cache, cached_property
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path

from eraselab.errors import EraselabError

KEY_BYTES = 32


class Server:
    """It ends with this process. Without `forks`, it serves one connection itself."""

    def __init__(self, forks: bool) -> None:
        self.forks, self._key = forks, secrets.token_bytes(KEY_BYTES)
        # -P keeps the working directory off the path, where a user's `tokenizers.py` could break our imports.
        command = [sys.executable, "-P", "-m", __name__, "forks" if forks else "once"]
        home = os.pathsep.join(path for path in sys.path if path and Path(path).resolve() != Path.cwd())
        self.process = subprocess.Popen(
            command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": home}
        )
        assert self.process.stdin
        self.process.stdin.write(self._key)

    @cached_property
    def _address(self) -> str:
        assert self.process.stdout
        if not (address := self.process.stdout.readline().decode().strip()):
            raise EraselabError("cannot start a process for the method; the lines above may say why")
        return address

    def connect(self) -> Connection:
        return Client(self._address, authkey=self._key)


def server(on_cpu: bool = True) -> Server:
    """It starts at once, and gets ready in the background. A fork is safe only on Linux, and not with a GPU."""
    if not (on_cpu and sys.platform == "linux"):
        return Server(forks=False)
    if _forking().process.poll() is not None:
        _forking.cache_clear()
    return _forking()


@cache
def _forking() -> Server:
    return Server(forks=True)


def _end_with_caller() -> None:
    """Its end of our standard input closes when it ends, however it does."""
    threading.Thread(target=lambda: os._exit(len(os.read(0, 1))), daemon=True).start()


def main(forks: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller decides what an interrupt ends
    key, announcement = os.read(0, KEY_BYTES), os.dup(1)
    os.dup2(2, 1)
    _end_with_caller()
    from eraselab.isolation.guest import Guest

    listener = Listener(authkey=key)
    os.write(announcement, f"{listener.address}\n".encode())
    if not forks:
        Guest(listener.accept()).serve()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no zombies are left
    while True:
        with listener.accept() as connection:
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _end_with_caller()
                Guest(connection).serve()


if __name__ == "__main__":
    main(sys.argv[1] == "forks")
