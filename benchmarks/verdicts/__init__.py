"""Prove `diff`'s verdicts: on sound pairs of runs, and with faults planted in every tensor."""
