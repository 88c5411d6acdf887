import platform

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
