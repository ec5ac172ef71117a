"""Starts processes quickly: a server imports torch and diffusers once, and forks a clean copy of itself for each.

multiprocessing's own fork server would run the user's main script again in every process.
"""

import gc
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
from functools import cached_property
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import NoReturn

from eraselab.errors import EraselabError
from eraselab.utils.imports import import_quickly

KEY_BYTES = 32
caller_is_ours = False  # true in the command line, where nothing has run that a fork of the caller could inherit
_forking: list["Server"] = []


class Server:
    """It ends with this process. Without `forks`, it serves one connection itself."""

    def __init__(self, forks: bool) -> None:
        self._key = secrets.token_bytes(KEY_BYTES)
        (theirs_in, self._to), (self._from, theirs_out) = os.pipe(), os.pipe()
        os.write(self._to, self._key)
        if forks and caller_is_ours:  # which saves importing everything a second time
            import_quickly("eraselab.erasure.method_guest")
            if os.fork() == 0:
                os.close(self._to)
                os.dup2(theirs_in, 0)
                os.dup2(theirs_out, 1)
                main(forks)
        else:
            # -P keeps the working directory off the path, where a user's `tokenizers.py` could break our imports.
            command = [sys.executable, "-P", "-m", __name__, "forks" if forks else "once"]
            home = os.pathsep.join(path for path in sys.path if path and Path(path).resolve() != Path.cwd())
            self._process = subprocess.Popen(
                command, stdin=theirs_in, stdout=theirs_out, env=os.environ | {"PYTHONPATH": home}
            )
        os.close(theirs_in)
        os.close(theirs_out)

    @cached_property
    def _address(self) -> str:
        with open(self._from) as announcement:  # noqa: PTH123
            if not (address := announcement.readline().strip()):
                raise EraselabError("cannot start a process for the method; the lines above may say why")
        return address

    def connect(self) -> Connection:
        try:
            return Client(self._address, authkey=self._key)
        except (OSError, EOFError) as error:
            _forking.clear()  # the next method gets a new one
            raise EraselabError(f"cannot start a process for the method ({error})") from error

    def __getstate__(self) -> dict[str, object]:
        """Another process can connect to it too."""
        return {"_key": self._key, "_address": self._address}


def can_fork() -> bool:
    """A fork is safe only on Linux, and it could not use an NVIDIA card."""
    return sys.platform == "linux" and not shutil.which("nvidia-smi")


def server(on_cpu: bool = True) -> Server:
    """It starts at once, and gets ready in the background."""
    global caller_is_ours
    if not (on_cpu and can_fork()):
        return Server(forks=False)
    if not _forking:
        _forking.append(Server(forks=True))
        caller_is_ours = False  # from here on it computes
    return _forking[0]


def adopt(callers: Server) -> None:
    """In a worker: start methods' processes as its caller does."""
    global caller_is_ours
    _forking[:], caller_is_ours = [callers], False


def _end_with_caller() -> None:
    """Its end of our standard input closes when it ends, however it does."""

    def wait() -> None:
        os.read(0, 1)
        if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def _become_guest(connection: Connection) -> NoReturn:
    from eraselab.erasure.method_guest import Guest

    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # so that any workers which the method starts can be ended with it
    Guest(connection).serve()


def main(forks: bool) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller decides what an interrupt ends
    key, announcement = os.read(0, KEY_BYTES), os.dup(1)
    os.dup2(2, 1)
    _end_with_caller()
    import_quickly("eraselab.erasure.method_guest")
    gc.freeze()  # a fork then neither copies nor searches all that was imported

    # On Linux the socket needs no file, whose path could be too long, and which would be left behind.
    listener = Listener(f"\0eraselab-{secrets.token_hex(8)}" if sys.platform == "linux" else None, authkey=key)
    os.write(announcement, os.fsencode(listener.address) + b"\n")
    if not forks:
        _become_guest(listener.accept())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no zombies are left
    while True:
        connection = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _end_with_caller()
            _become_guest(connection)
        connection.close()


if __name__ == "__main__":
    main(sys.argv[1] == "forks")
