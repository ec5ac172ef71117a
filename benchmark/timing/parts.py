"""The parts of `eraselab speed`. They are only named here, so that the command line can list them without torch."""

# Each is a function of this package, from a `Race` to its laps.
PARTS = {
    "generation": "drawing:generation",
    "attacks": "drawing:editors",
    "flow": "drawing:flow",
    "judges": "scoring:judges",
    "suite": "scoring:suite",
    "tables": "scoring:tables",
    "scripts": "training:scripts",
    "methods": "training:methods",
    "searches": "training:searches",
    "sweep": "training:sweep",
    "whole-generate": "processes:generate",
    "whole-run": "processes:run",
    "whole-sweep": "processes:sweep",
    "cores": "processes:cores",
}
ON_SD14 = ("generation", "attacks", "judges", "scripts")  # the others need a model that has learnt something
