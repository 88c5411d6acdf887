"""Where a result came from: code, libraries and machine."""

import json
import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

_LIBRARIES = ("fsdbench", "torch", "numpy", "scipy", "pandas", "matplotlib")
_CPUINFO = Path("/proc/cpuinfo")


def provenance(device: str, threads: int) -> dict[str, object]:
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    return {
        "commit": commit(),
        "versions": {"python": platform.python_version(), **versions},
        "hardware": hardware(device),
        "threads": threads,
    }


def hardware(device: str) -> dict[str, object]:
    return {
        "processor": processor(device),
        "cpu": _cpu(),
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "device": device,
    }


def processor(device: str) -> str:
    if torch.device(device).type == "cuda":
        # A cluster's login node has none.
        return torch.cuda.get_device_name(device) if torch.cuda.is_available() else "some GPU"
    return _cpuinfo().get("model name") or platform.processor() or platform.machine()


def _cpu() -> str:
    """What tells CPUs of one name apart. Virtual machines often give several the same name."""
    info = _cpuinfo()
    parts = [f"{key.split()[-1]} {info[key]}" for key in ("cpu family", "model") if key in info]
    return ", ".join([*parts, f"{torch.backends.cpu.get_cpu_capability()} kernels"])


def _cpuinfo() -> dict[str, str]:
    """Linux's description of the first core; empty elsewhere."""
    try:
        first_core = _CPUINFO.read_text().partition("\n\n")[0]
    except OSError:
        return {}
    fields = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}


def commit() -> str | None:
    """The checkout's commit, marked if its code was edited; or the one that pip installed."""
    root = Path(__file__).resolve().parents[2]
    # An installed copy may lie within somebody else's repository, so git must not look upwards.
    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            edited = _git(root, "status", "--porcelain", "estimators", "datasets", "harness")
            return _git(root, "rev-parse", "HEAD") + ("-dirty" if edited else "")
    origin = json.loads(metadata.distribution("fsdbench").read_text("direct_url.json") or "{}")
    found: str | None = origin.get("vcs_info", {}).get("commit_id")
    return found


def _git(root: Path, *arguments: str) -> str:
    done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=True)
    return done.stdout.strip()
