"""The two papers' checkable claims, in our words, each with the rules that test it."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from fsdbench.reports.claims import evidence as by
from fsdbench.reports.claims.rules import Rule, judge
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.published import (
    CIFAR,
    POSTER,
    STATED,
    TABLE_4,
    WIDE,
    published_accuracy,
)


@dataclass(frozen=True)
class Claim:
    key: str
    source: str
    statement: str
    rules: Sequence[Rule]


_SPLIT, _PERMUTED = "split-mnist", "permuted-mnist"
_PAPERS = (_SPLIT, _PERMUTED, CIFAR)
_UCI = list(TABLE_4["bgln-d"])
_WITH_CORESETS = ["fromp", "s-fsvi"]


def _bgln(benchmark: str) -> list[str]:
    """The paper runs no BGLN-D on CIFAR."""
    return ["bgln-s"] if benchmark == CIFAR else ["bgln-s", "bgln-d"]


def _near_published(source: str, label: str, benchmark: str, printed_as: str = "") -> Rule:
    value = published_accuracy(source, label, printed_as or benchmark)
    return Rule([benchmark], [by.ACCURACY], [label], [value], allowance=0.5)


def _less_memory(metric: by.Metric, benchmark: str) -> Rule:
    share = 1 - STATED["memory_saved"]
    return Rule([benchmark], [metric], ["bgln-s"], _WITH_CORESETS, share=share, subset_counts=True)


CLAIMS = [
    Claim(
        "closer-than-ntk",
        "paper, Figure 3a",
        "BGLN is closer to the true FSD than NTK.",
        [Rule([_PERMUTED], [by.FACTOR], _bgln(_PERMUTED), ["ntk"])],
    ),
    Claim(
        "minimizes-better",
        "paper, Figure 3b",
        "BGLN minimizes the true FSD better than EWC and NTK.",
        [
            Rule([_PERMUTED], [by.PENALTY_FSD], ["bgln-d", "bgln-d-cw"], [rival])
            for rival in ("ewc", "ntk")
        ],
    ),
    Claim(
        "activations-over-parameters",
        "paper, Figure 4",
        "On one coreset, linearized activations rank pairs better than NTK.",
        [Rule([CIFAR], [by.RANKING], ["laftr"], ["ntk"], subset_counts=True)],
    ),
    Claim(
        "keeps-the-curve",
        "paper, Figure 1",
        "In one dimension, BGLN keeps task 1 better than other methods.",
        [Rule(["toy-curve"], [by.TOY_ERROR], _bgln("toy-curve"), ["ewc", "ntk"])],
    ),
    Claim(
        "bgln-accuracy",
        "paper, Table 1",
        "BGLN reaches the accuracies printed. The paper states no width: its authors' code has the "
        "wide network, and its rivals had the narrow one.",
        [
            *(_near_published("paper", label, _SPLIT) for label in _bgln(_SPLIT)),
            *(
                _near_published("paper", label, name, _PERMUTED)
                for name in (WIDE, _PERMUTED)
                for label in _bgln(name)
            ),
            _near_published("paper", "bgln-s", CIFAR),
        ],
    ),
    Claim(
        "class-wise-helps",
        "paper, Section 5.1",
        "Class-wise statistics help.",
        [
            Rule([_PERMUTED], [by.FACTOR], ["bgln-s-cw"], ["bgln-s"]),
            Rule([_PERMUTED], [by.PENALTY_FSD], ["bgln-d-cw"], ["bgln-d"]),
            *(Rule([name], [by.ACCURACY], ["bgln-s-cw"], ["bgln-s"]) for name in _PAPERS),
        ],
    ),
    Claim(
        "diagonal-costs-little",
        "paper, Section 5.4",
        "A diagonal covariance costs little. The paper's own largest loss is under 2 points.",
        [Rule([name], [by.ACCURACY], ["bgln-s-var"], ["bgln-s"], allowance=2) for name in _PAPERS],
    ),
    Claim(
        "beats-parametric",
        "paper, Section 5.1",
        "BGLN beats the parametric methods.",
        [Rule([name], [by.ACCURACY], _bgln(name), ["ewc", "osla", "vcl"]) for name in _PAPERS],
    ),
    Claim(
        "rivals-non-parametric",
        "paper, Section 5.1",
        "BGLN rivals the non-parametric methods.",
        [Rule([name], [by.ACCURACY], _bgln(name), _WITH_CORESETS, allowance=1) for name in _PAPERS],
    ),
    Claim(
        "forgets-less",
        "paper, Table 2",
        "On MNIST, BGLN forgets less than FROMP and S-FSVI.",
        [Rule([name], [by.TRANSFER], _bgln(name), _WITH_CORESETS) for name in _PAPERS[:2]],
    ),
    Claim(
        "ntk-leads-on-cifar",
        "paper, Section 5.1",
        "On Split CIFAR, NTK beats the earlier methods.",
        [Rule([CIFAR], [by.ACCURACY], ["ntk"], ["ewc", *_WITH_CORESETS])],
    ),
    Claim(
        "less-memory",
        "paper, Section 1",
        f"BGLN needs {STATED['memory_saved']:.0%} less memory than the non-parametric methods. "
        "Bytes include the covariance and the anchors' weights.",
        [_less_memory(by.BYTES, name) for name in _PAPERS],
    ),
    Claim(
        "fewer-datapoints",
        "paper, Figure 2",
        "The same, where a mean and a covariance count as two datapoints, and weights as none.",
        [_less_memory(by.DATAPOINTS, CIFAR)],
    ),
    Claim(
        "influence-correlates",
        "paper, Section 1",
        f"BGLN's influence estimates correlate over {STATED['correlation']:.0%} with the truth.",
        [Rule(_UCI, [by.MIN_PEARSON], ["bgln-d"], [STATED["correlation"]], controls=["none"])],
    ),
    Claim(
        "influence-beats-rivals",
        "paper, Table 4",
        "BGLN's influence estimates beat EWC's and CG's. CG converges and the PBRF, which is the "
        "truth here, does not, so the two answer slightly different questions.",
        [
            Rule(_UCI, [by.PEARSON, by.SPEARMAN], ["bgln-d"], [rival], controls=["none"])
            for rival in ("ewc", "cg")
        ],
    ),
    Claim(
        "finds-mislabels",
        "paper, Figure 6",
        "The PBRF and BGLN find wrong labels sooner than chance.",
        [Rule(["mnist"], [by.AREA], ["pbrf", "bgln-s"], ["random"], controls=["none", "loss"])],
    ),
    Claim(
        "s-fsvi-accuracy",
        "poster, its table",
        "S-FSVI reaches the accuracies printed.",
        [_near_published("poster", "s-fsvi", name) for name in POSTER["s-fsvi"]],
    ),
    Claim(
        "s-fsvi-leads",
        "poster, its table",
        "S-FSVI beats FROMP and VCL.",
        [
            Rule([name], [by.ACCURACY], ["s-fsvi"], [rival])
            for name in POSTER["s-fsvi"]
            for rival in ("fromp", "vcl-coreset")
        ],
    ),
]


def check_claims(studies: Sequence[Study]) -> pd.DataFrame:
    """`claims.csv`: a row for each rule of each claim."""
    return pd.DataFrame(
        {"claim": claim.key, "source": claim.source, "statement": claim.statement}
        | judge(rule, studies)._asdict()
        for claim in CLAIMS
        for rule in claim.rules
    )
