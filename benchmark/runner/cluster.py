"""Spreads a run over Ray. Workers call the same functions as the serial runner, and share its store."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from eraselab.errors import BadInput, EraselabError, one_line
from eraselab.planning.workload import Workload
from eraselab.runner.pool import Actor, Pool, Task
from eraselab.runner.worker import Setup
from eraselab.utils.progress import console


class RayActor(Actor):
    """One that Ray may start again."""

    _begun: object = None  # the workload that it has heard of

    def work_on_ray(self, workloads: list[Any], function: Callable[..., Any], *task: Any) -> Any:
        """Every task names the workload, once there is one, because an actor that died starts again without it."""
        import ray

        try:
            if workloads and self._begun != workloads[0]:
                self.begin(ray.get(workloads[0]))
                self._begun = workloads[0]
            return self.work(function, *task)
        except EraselabError as error:
            return error  # raised again by the driver, without Ray's traceback


class RayWorkers(Pool):
    """An actor for each GPU, or without GPUs as many as are asked for."""

    def __init__(self, ray: Any, setup: Setup, count: int | None, is_local: bool) -> None:
        resources = ray.cluster_resources()
        gpus = 0 if setup.device == "cpu" else int(resources.get("GPU", 0))
        room = min(gpus or int(resources["CPU"]), int(resources["CPU"]))
        super().__init__(setup, min(count or room, room))
        if self.count < (count or 0):
            console.print(f"using {self.count} of {count} workers: one for each {'GPU' if gpus else 'core'}")
        threads = max(1, torch.get_num_threads() // self.count) if is_local else None
        # An actor that dies starts again, and finds what was finished of its task in the store.
        actor = ray.remote(num_cpus=1, num_gpus=min(1, gpus), max_restarts=-1, max_task_retries=3)(RayActor)
        self._ray, self._actors = ray, [actor.remote(setup, threads, self.count) for _ in range(self.count)]
        self._workloads: list[Any] = []

    def begin(self, workload: Workload) -> None:
        self._workloads = [self._ray.put(workload)]  # in a list, so that Ray does not unpack it for every task

    def _submit(self, worker: int, task: Task) -> Future[Any]:
        return self._actors[worker].work_on_ray.remote(self._workloads, task.function, *task.arguments).future()

    def _result(self, future: Future[Any]) -> Any:
        try:
            result = future.result()
        except self._ray.exceptions.RayError as error:
            raise EraselabError(f"a worker kept failing ({one_line(error)}); finished work is kept") from error
        if isinstance(result, EraselabError):
            raise result
        return result


@contextmanager
def ray_workers(setup: Setup, count: int | None, address: str | None) -> Iterator[RayWorkers]:
    """Join the cluster at `address`, or start a private one."""
    import ray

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
