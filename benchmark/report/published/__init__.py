"""The papers' figures: which of them a run can be compared with, and whether it agrees."""
