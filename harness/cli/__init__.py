"""The `fsdbench` command."""

from fsdbench.harness.cli.app import main

__all__ = ["main"]
