"""Each check turns the samples of a group's ranks into observations, with its `judge`."""
