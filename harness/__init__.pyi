from .runs.library import run_experiments as run_experiments
