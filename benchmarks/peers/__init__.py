"""The guard and `check` beside other tools, on the same faults in the same run."""
