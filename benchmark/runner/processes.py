"""Workers as processes of this machine, without Ray. They start as a user's method's process does."""

import os
import signal
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import psutil
import torch

from eraselab.errors import EraselabError
from eraselab.planning.workload import Workload
from eraselab.plugins.isolation.channel import Channel, Closed
from eraselab.plugins.isolation.process import Process
from eraselab.plugins.isolation.server import Server, adopt, server
from eraselab.runner.pool import Actor, Pool, Task
from eraselab.runner.worker import Setup


class WorkerProcess(Process):
    """A thread of ours waits for each call, and meanwhile prints what the process says."""

    def __init__(self, started: Server) -> None:
        super().__init__(started)
        self._thread = ThreadPoolExecutor(1)

    def become_actor(self, setup: Setup, threads: int, workers: int) -> None:
        self.channel.tell("hand_over", _serve, self._server, setup, threads, workers)

    def submit(self, name: str, *arguments: Any) -> Future[Any]:
        return self._thread.submit(self.channel.call, name, *arguments)

    def close(self) -> None:
        """Interrupted, a worker removes a file that it has half written, and ends any method's process."""
        with suppress(psutil.NoSuchProcess):
            self._process.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
        super().close()
        self._thread.shutdown(cancel_futures=True)


def _serve(channel: Channel, callers: Server, setup: Setup, threads: int, workers: int) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        adopt(callers)
        channel.served = Actor(setup, threads, workers)
        channel.serve()
    finally:
        os._exit(0)  # a fork of the command line must not leave the blocks that its caller is in


class LocalWorkers(Pool):
    """They share this process's threads out evenly."""

    def __init__(self, setup: Setup, processes: list[WorkerProcess]) -> None:
        super().__init__(setup, len(processes))
        self._processes = processes
        for process in processes:
            process.become_actor(setup, max(1, torch.get_num_threads() // self.count), self.count)

    def begin(self, workload: Workload) -> None:
        for future in [process.submit("begin", workload) for process in self._processes]:
            self._result(future)

    def _submit(self, worker: int, task: Task) -> Future[Any]:
        return self._processes[worker].submit("work", task.function, *task.arguments)

    def _result(self, future: Future[Any]) -> Any:
        try:
            return future.result()
        except Closed as error:
            raise EraselabError(
                "a worker died: it crashed, or was killed, perhaps for lack of memory; "
                "finished work is kept, and the same command resumes, also with --workers 1"
            ) from error


@contextmanager
def local_workers(setup: Setup, count: int) -> Iterator[LocalWorkers]:
    servers = [server() for _ in range(count)]  # where none can fork, these get ready side by side
    with ExitStack() as running:
        yield LocalWorkers(setup, [running.enter_context(WorkerProcess(each)) for each in servers])
