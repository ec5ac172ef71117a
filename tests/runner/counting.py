"""`python counting.py LOG MOST ARGUMENTS...`: the command line, noting each image drawn, and killed after MOST."""

import os
import signal
import sys

from eraselab import cli
from eraselab.engine.engine import Engine
from eraselab.runner import receipt, staffing

if __name__ == "__main__":
    log, most, images = sys.argv.pop(1), int(sys.argv.pop(1)), Engine.images

    def counted(engine, latents):
        with open(log, "a") as file:  # noqa: PTH123
            if file.tell() >= most:
                os.kill(os.getpid(), signal.SIGKILL)
            file.write("." * len(latents))
        return images(engine, latents)

    Engine.images = counted
    staffing.processes_that_pay = lambda setup: 1  # another process would not count
    receipt.Receipt.records = lambda self: None  # it is the store that has to know finished work
    cli.main()
