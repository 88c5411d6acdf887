from .runs.run import run_experiments as run_experiments
