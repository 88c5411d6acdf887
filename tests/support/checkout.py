"""A copy of the source that a test may edit, and run in a process of its own."""

import os
import shutil
import subprocess
import sys

from digits import ROOT

FOLDERS = ["estimators", "datasets", "harness", "reports"]


class Checkout:
    def __init__(self, folder):
        self.folder, self.source = folder, folder / "source" / "fsdbench"
        for name in FOLDERS:
            shutil.copytree(ROOT / name, self.source / name, ignore=lambda *_: ["__pycache__"])

    def python(self, code, *arguments):
        """What it prints to both streams. It must succeed."""
        done = subprocess.run(
            [sys.executable, "-c", code, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": str(self.source.parent)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    def fsdbench(self, *arguments):
        return self.python("from fsdbench.harness.cli import main; main()", *arguments)
