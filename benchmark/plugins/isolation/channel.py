"""Calls between two processes. While one waits for an answer, it serves the other's calls."""

import pickle
import threading
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from eraselab.errors import EraselabError, portable


class Closed(EraselabError):
    """The other process has ended."""


class Channel:
    """The other side calls the methods of `served` by name."""

    def __init__(self, connection: Connection, served: object) -> None:
        self._connection, self.served, self._sending = connection, served, threading.Lock()
        self.interrupted = False  # then the other side is still at work

    @property
    def is_open(self) -> bool:
        return not self._connection.closed

    def call(self, name: str, *arguments: Any) -> Any:
        self._send("call", name, arguments)
        try:
            return self.serve()
        except KeyboardInterrupt:
            self.interrupted = True
            raise

    def tell(self, name: str, *arguments: Any) -> None:
        """A call that has no answer, which any thread may make."""
        self._send("tell", name, arguments)

    def serve(self) -> Any:
        """Until an answer arrives."""
        while True:
            try:
                kind, name, content = pickle.loads(self._connection.recv_bytes())
            except (EOFError, OSError) as error:
                raise _died() from error
            match kind:
                case "answer":
                    return content
                case "error":
                    raise content
                case "tell":
                    getattr(self.served, name)(*content)
                case "call":
                    self._answer(name, content)

    def close(self) -> None:
        self._connection.close()

    def _answer(self, name: str, arguments: tuple[Any, ...]) -> None:
        try:
            answer = getattr(self.served, name)(*arguments)
        except (Exception, SystemExit) as error:
            self._send("error", name, portable(error))
        else:
            self._send("answer", name, answer)

    def _send(self, *message: Any) -> None:
        content = cloudpickle.dumps(message)
        try:
            with self._sending:
                self._connection.send_bytes(content)
        except OSError as error:
            raise _died() from error


def _died() -> Closed:
    return Closed("the method's process died: it crashed, or was killed, perhaps for lack of memory")
