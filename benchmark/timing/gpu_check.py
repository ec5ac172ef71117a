"""`make gpu-check`: all that only a GPU can show, on the released architectures with random weights.

    python -m eraselab.timing.gpu_check FILE.csv [PART...]

Each part has a process of its own, so that a crash ends only that part. It needs no network.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import pandas as pd
import psutil
import torch

from eraselab.report.sheets import csv_text, write_csv
from eraselab.timing import large_check, sd_check
from eraselab.timing.check_rows import Row, attempt, hold_to
from eraselab.timing.large_architectures import GIGABYTES
from eraselab.utils.devices import choose_device, unusable_card
from eraselab.utils.progress import console


@dataclass(frozen=True)
class Part:
    """Some checks. Those that are not `alone` are held to their card, and run side by side where there is room."""

    name: str
    family: str
    rows: Callable[[Path], Iterator[Row]]
    card: int  # the GB that it needs there...
    main_memory: int  # ...and here
    alone: bool = False


PARTS = [
    Part("prepare", "sd14", sd_check.prepare, 8, 8, alone=True),
    Part("flux-memory", "flux", partial(large_check.memory, family="flux"), GIGABYTES["flux"], 85),
    *(Part("methods", "sd14", partial(sd_check.methods, names=sd_check.METHODS[i::2]), 16, 18) for i in range(2)),
    Part("attacks", "sd14", partial(sd_check.attacks, names=sd_check.ATTACKS), 16, 14),
    Part("sdxl-memory", "sdxl", partial(large_check.memory, family="sdxl"), GIGABYTES["sdxl"], 40),
    Part("sd3-memory", "sd3", partial(large_check.memory, family="sd3"), GIGABYTES["sd3"], 40),
    Part("drawing", "sd14", sd_check.drawing, 16, 12, alone=True),
    Part("drawing", "sd14", sd_check.compiling_again, 16, 8, alone=True),
    Part("training", "sd14", sd_check.training, 16, 18, alone=True),
    Part("sdxl-drawing", "sdxl", partial(large_check.drawing, family="sdxl"), GIGABYTES["sdxl"], 8, alone=True),
    Part("flux-drawing", "flux", partial(large_check.drawing, family="flux"), GIGABYTES["flux"], 16, alone=True),
]


def findings(parts: Sequence[Part], folder: Path, card: float, main_memory: float) -> Iterator[tuple[str, Row]]:
    """Each row with its family, as it comes. `card` and `main_memory` are this machine's, in GB."""

    def fit(together: list[Part]) -> bool:
        room = sum(p.card for p in together) <= card and sum(p.main_memory for p in together) <= main_memory
        return room and (len(together) == 1 or not any(p.alone for p in together))

    for part in (part for part in parts if not fit([part])):
        needs = f"it needs a card of {part.card} GB, and {part.main_memory} GB of main memory"
        yield part.family, Row(part.name, "not checked", needs)
    waiting, running = [part for part in parts if fit([part])], dict[Connection, tuple[Part, BaseProcess]]()
    spawning = multiprocessing.get_context("spawn")
    while waiting or running:
        while waiting and fit([waiting[0], *(part for part, _ in running.values())]):
            part, (ours, theirs) = waiting.pop(0), spawning.Pipe(duplex=False)
            running[ours] = part, spawning.Process(target=_send_rows, args=(part, folder, theirs))
            running[ours][1].start()
            theirs.close()
        ready = wait(list(running))
        for pipe, (part, process) in [(pipe, running[pipe]) for pipe in running if pipe in ready]:
            try:
                yield part.family, pipe.recv()
            except EOFError:
                process.join()
                del running[pipe]
                if process.exitcode:
                    yield part.family, Row(part.name, "error", f"its process ended with {process.exitcode}", False)


def _send_rows(part: Part, folder: Path, pipe: Connection) -> None:
    def rows() -> Iterator[Row]:
        if not part.alone:
            hold_to(part.card)
        yield from part.rows(folder)

    for row in attempt(part.name, rows()):
        pipe.send(row)
    pipe.send(Row(part.name, "main memory GB", round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 1)))


def main(out: str, *names: str) -> None:
    known = dict.fromkeys(part.name for part in PARTS[1:])
    if not known.keys() >= set(names):
        sys.exit(f"the parts are {', '.join(known)}")
    if choose_device(None).type != "cuda":
        sys.exit(f"gpu-check needs an NVIDIA card: {unusable_card() or 'none was found'}")
    parts = [PARTS[0], *(part for part in PARTS[1:] if part.name in (names or known))]
    # As they are sold: a card of 16 GB has somewhat less than 16 GiB.
    card, main_memory = torch.cuda.mem_get_info()[1] / 1e9 + 0.5, psutil.virtual_memory().total / 1e9
    rows, start = [], time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        for family, row in findings(parts, Path(folder), card, main_memory):
            line = f"{time.perf_counter() - start:4.0f} s  {family}, {row.of}, {row.measure}: {row.value}"
            console.print(line if row.passed else f"{line}  FAILED", markup=False)
            rows.append((family, *row))
            write_csv(table := pd.DataFrame(rows, columns=["family", *Row._fields]), Path(out))
    sys.exit(0 if table["passed"].all() else f"failed:\n{csv_text(table[~table['passed']])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
