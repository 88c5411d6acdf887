import platform
import subprocess

import torch

from fsdbench.harness.engine import provenance

KERNELS = f"{torch.backends.cpu.get_cpu_capability()} kernels"


def describe(monkeypatch, path):
    monkeypatch.setattr(provenance, "_CPUINFO", path)
    hardware = provenance.hardware("cpu")
    return hardware["processor"], hardware["cpu"]


def test_two_processors_of_one_name_are_told_apart(tmp_path, monkeypatch):
    path = tmp_path / "cpuinfo"
    for model in (1, 17):
        core = f"cpu family\t: 25\nmodel\t\t: {model}\nmodel name\t: AMD EPYC\n\n"
        path.write_text(core + "model name\t: another core\n")
        assert describe(monkeypatch, path) == ("AMD EPYC", f"family 25, model {model}, {KERNELS}")


def test_a_system_without_cpuinfo_is_still_described(tmp_path, monkeypatch):
    name = platform.processor() or platform.machine()
    assert describe(monkeypatch, tmp_path / "none") == (name, KERNELS)


def test_a_checkout_that_is_imported_through_a_link_names_its_commit(tmp_path, monkeypatch):
    (tmp_path / "clone/harness/engine").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "clone/harness")
    git = ["git", "-C", tmp_path / "clone", "-c", "user.name=t", "-c", "user.email=t@example.org"]
    for arguments in (["init"], ["commit", "--allow-empty", "--no-gpg-sign", "-m", "Source"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    monkeypatch.setattr(provenance, "__file__", str(tmp_path / "link/engine/provenance.py"))
    assert provenance.commit() == head
