"""Timing in rounds, each beside a reference workload; and the targets' table at the end."""

import statistics
import time
from pathlib import Path

import pytest
import torch
from speed_problems import plain_pass
from threadpoolctl import threadpool_limits

from fsdbench.estimators import available, load_plugin

_REFERENCE_CALLS = 8
_PASSES, _SIZES = pytest.StashKey(), pytest.StashKey()
# A title, the benchmarks above and below the line, and the bound. A * means the fastest.
_TARGETS = [
    ("bgln-d: Algorithm 2 as printed ÷ ours", "printed[bgln-d]", "gradient[bgln-d-mlp]", "≥ 4"),
    ("bgln-d-cw: the same", "printed[bgln-d-cw]", "gradient[bgln-d-cw-mlp]", "≥ 5"),
    ("bgln-s: Algorithm 1 as printed ÷ ours", "printed[bgln-s]", "gradient[bgln-s-mlp]", ""),
    ("bgln-s ÷ the model's own pass", "gradient[bgln-s-mlp]", "floor[mlp]", "≤ 1.3"),
    ("mixture ÷ the model's own pass", "gradient[mixture-mlp]", "floor[mlp]", "≤ 1.3"),
    *(
        (
            f"Nine {name} ÷ a plain step on 384",
            f"step[{name}-128]",
            "step[plain-384]",
            "≤ 1.25",
        )
        for name in ("bgln-s", "mixture")
    ),
    ("distilgpt2: drift ÷ two forward passes", "drift[ours]", "drift[two passes]", "≤ 1.25"),
    ("distilgpt2: a penalty ÷ plain PyTorch", "text_penalty[ours]", "text_penalty[plain]", "≤ 1"),
    (
        "distilgpt2: a penalty ÷ its own step",
        "text_penalty[ours]",
        "text_penalty[own step]",
        "≤ 1.3",
    ),
    ("50 removals: one by one ÷ together", "removals[1]", "removals[50]", "≥ 2"),
    ("ewc's fit: the fastest peer ÷ ours", "peer_fit[ewc-*]", "fit[ewc-mlp]", "≥ 1.7"),
    ("kfac's fit: the fastest peer ÷ ours", "peer_fit[kfac-*]", "fit[kfac-mlp]", "≥ 1.7"),
    ("ntk's value ÷ curvlinops' Jacobian", "jacobian[ntk]", "jacobian[curvlinops]", "≤ 1"),
    *(
        (f"{name}: 10× the {what}", f"{what}[{name}-10]", f"{what}[{name}-1]", "≤ 11")
        for what, names in {
            "rows": ("ewc", "kfac", "bgln-d", "mixture"),
            "pairs": ("mixture",),
        }.items()
        for name in names
    ),
]


def pytest_addoption(parser):
    parser.addoption("--plugin", action="append", default=[], help="A file with estimators.")


def pytest_generate_tests(metafunc):
    if "estimator" in metafunc.fixturenames:
        for path in metafunc.config.getoption("plugin"):
            load_plugin(Path(path))
        metafunc.parametrize("estimator", list(available()))


@pytest.fixture
def timed(benchmark, request):
    """`timed(work, calls)` times rounds of `calls` calls, and gives the result of one."""

    def measure(work, calls=1, rounds=8, network="mlp"):
        reference, beside = plain_pass(network), []

        def time_reference():
            start = time.perf_counter()
            for _ in range(_REFERENCE_CALLS):
                reference()
            beside.append((time.perf_counter() - start) / _REFERENCE_CALLS)

        def one_round():
            for _ in range(calls):
                work()

        result, _ = work(), reference()
        benchmark.pedantic(one_round, setup=time_reference, rounds=rounds)
        if benchmark.stats:
            # For each round: the seconds of as many reference passes as it has calls.
            benchmark.extra_info["reference"] = [calls * seconds for seconds in beside[:rounds]]
            ratios = [
                seconds / (calls * r)
                for seconds, r in zip(benchmark.stats["data"], beside, strict=False)
            ]
            passes = request.config.stash.setdefault(_PASSES, {})
            passes[request.node.name.removeprefix("test_")] = statistics.median(ratios)
        return result

    torch.set_flush_denormal(True)
    with threadpool_limits(1):
        yield measure
    torch.set_flush_denormal(False)


@pytest.fixture
def sized(request):
    """`sized(title, value, bound)` adds a line to the targets' table."""
    return lambda *line: request.config.stash.setdefault(_SIZES, []).append(line)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    """Reported, and never asserted: a busy machine must not fail a build."""
    passes, lines = config.stash.get(_PASSES, {}), config.stash.get(_SIZES, [])
    if not passes and not lines:
        return

    def fastest(pattern):
        start = pattern.removesuffix("*]")
        return min((n for name, n in passes.items() if name.startswith(start)), default=None)

    terminalreporter.section(
        "Each call's median time, in the model's own forward and backward passes"
    )
    for name, value in passes.items():
        terminalreporter.line(f"{name:40}{value:10.2f}")
    terminalreporter.section("Targets")
    for title, above, below, bound in _TARGETS:
        if None not in (both := (fastest(above), fastest(below))):
            lines.append((title, both[0] / both[1], bound))
    for title, value, bound in lines:
        limit = float(bound[2:] or value)
        missed = value < limit if bound.startswith("≥") else value > limit
        terminalreporter.line(f"{title:44}{value:8.2f}  {bound:6}{'  MISSED' * missed}")
