"""Every process must collect the same tests, or pytest-xdist refuses to run them."""

import os
import subprocess
import sys

from digits import ROOT


def collected(hash_seed):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-qqq", "-p", "parameter_dump"]
    env = os.environ | {"PYTHONHASHSEED": hash_seed}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True)
    return [line for line in done.stdout.splitlines() if "::" in line]


def test_no_id_or_parameter_depends_on_the_clock_on_chance_or_on_the_order_of_a_set():
    first = collected("1")  # This takes seconds, so the second collection sees another time.
    assert len(first) > 1000
    assert collected("2") == first
