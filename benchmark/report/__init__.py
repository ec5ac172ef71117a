"""Leaderboards, the report and the regression gate, built from stored scores without torch."""
