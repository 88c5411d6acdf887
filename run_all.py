"""Every experiment, then the report. Takes the options of `fsdbench run`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # With this folder on the path, a plugin's `import datasets` would get ours.
    sys.path[:] = [at for at in sys.path if Path(at).resolve() != Path(__file__).resolve().parent]

    from fsdbench.harness.cli import main

    main(["run", *sys.argv[1:]])
