"""The benchmark: networks, training, experiments, the job store and the command line."""
