"""Spreads a run over Ray. Workers call the same functions as the serial runner, and share its store."""

import os
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from unittest.mock import patch

import torch

from eraselab.bench import Bench, Setup
from eraselab.errors import BadInput, EraselabError, one_line

T = TypeVar("T")
_benches: dict[str, Bench] = {}  # in a worker: the bench of the current run, loaded once


def _work(run: str, setup: Setup, threads: int | None, function: Callable[..., Any], *task: Any) -> Any:
    try:
        if run not in _benches:
            _benches.clear()
            torch.set_num_threads(threads or torch.get_num_threads())
            _benches[run] = Bench(setup)
        return function(_benches[run], *task)
    except EraselabError as error:
        return error  # raised again by the driver, without Ray's traceback


class RayWorkers:
    def __init__(self, ray: Any, setup: Setup, count: int | None, is_local: bool) -> None:
        resources = ray.cluster_resources()
        gpus = 0 if setup.device == "cpu" else int(resources.get("GPU", 0))
        self.count = count or gpus or int(resources["CPU"])
        threads = max(1, torch.get_num_threads() // self.count) if is_local else None
        self._ray, self._shared = ray, (uuid.uuid4().hex, ray.put(setup), threads)
        # A task whose worker dies runs again, and finds what was finished in the store.
        share = 1 / -(-self.count // gpus) if gpus else 0
        self._remote = ray.remote(num_cpus=1, num_gpus=share, max_calls=0, max_retries=3)(_work)

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        waiting, started, running = deque(tasks), deque[Any](), list[Any]()
        while waiting or started:
            while waiting and len(running) < self.count:
                started.append(self._remote.remote(*self._shared, function, *waiting.popleft()))
                running.append(started[-1])
            _, running = self._ray.wait(running)
            while started and started[0] not in running:
                yield self._result(started.popleft())

    def _result(self, reference: Any) -> Any:
        try:
            result = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            raise EraselabError(f"a worker kept failing ({one_line(error)}); finished work is kept") from error
        if isinstance(result, EraselabError):
            raise result
        return result


@contextmanager
def ray_workers(setup: Setup, count: int | None, address: str | None) -> Iterator[RayWorkers]:
    """Join the cluster at `address`, or start a private one."""
    try:
        import ray
    except ImportError as error:
        raise BadInput("several workers need Ray: install eraselab with its [ray] extra") from error
    if ray.is_initialized():
        raise BadInput("this process is already connected to Ray; call ray.shutdown() first")
    try:
        if address:
            _join(ray, address)
        else:
            _start_privately(ray, count)
        yield RayWorkers(ray, setup, count, is_local=not address)
    finally:
        ray.shutdown()


def _join(ray: Any, address: str) -> None:
    if address == "local":
        raise BadInput("for workers on this machine, give --workers without --ray-address")
    try:
        ray.init(address, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise BadInput(f"cannot join the Ray cluster at {address}: {one_line(error)}") from error


def _start_privately(ray: Any, count: int | None) -> None:
    """A cluster that listens on loopback and calls nobody."""
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    settings["RAY_worker_niceness"] = "0"  # at Ray's default, any other busy process starves the workers
    with (
        patch.dict(os.environ, settings),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # else Ray swaps loopback for the LAN address
        # This process asks the cloud's metadata service where it runs, even with the dashboard and statistics off.
        patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init("local", num_cpus=count, include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="ERROR")
