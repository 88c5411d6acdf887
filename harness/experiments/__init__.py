"""The experiments. Any module here may register one: see `planning.experiment`."""
