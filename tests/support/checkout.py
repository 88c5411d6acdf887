"""A copy of the source that a test may edit, and run in a process of its own."""

import json
import os
import shutil
import subprocess
import sys

from digits import ROOT

FOLDERS = ["estimators", "datasets", "harness", "reports"]

_SCRIPT = """
import json, sys
from fsdbench.harness.cli import main
from fsdbench.harness.cli.commands import heavy_imports

commands, report = json.loads(sys.argv[1])
if not report:
    with heavy_imports():
        from fsdbench.harness.runs import run
    run.show_report = lambda *_: None
for words in commands:
    try:
        main(words)
    except SystemExit as end:
        if end.code:
            raise
"""


class Checkout:
    def __init__(self, folder):
        self.folder, self.source = folder, folder / "source" / "fsdbench"
        for name in FOLDERS:
            shutil.copytree(ROOT / name, self.source / name, ignore=lambda *_: ["__pycache__"])

    def fsdbench(self, *arguments):
        return self.commands(arguments)

    def commands(self, *commands, report=True):
        """What these commands print to both streams, in one process. They must succeed."""
        lines = [[str(word) for word in words] for words in commands]
        done = subprocess.run(
            [sys.executable, "-c", _SCRIPT, json.dumps([lines, report])],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": str(self.source.parent)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout
