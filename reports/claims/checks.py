"""The verdicts on all claims, as a table."""

from collections.abc import Sequence

import pandas as pd

from fsdbench.reports.claims import evidence as by
from fsdbench.reports.claims.rules import ENOUGH_SEEDS, judge
from fsdbench.reports.claims.statements import CLAIMS
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render.tables import SHORTENED, Line, TextTable

HOW_JUDGED = (
    f"A comparison is settled if it comes out the same way on each of {ENOUGH_SEEDS} or more "
    "shared seeds. With fewer, every seed must be clear of the other method's by "
    f"{by.ACCURACY.noise} points of accuracy, {by.PEARSON.noise} in influence's scores, "
    f"{by.RANKING.noise} in fidelity's Spearman, or a ratio of {by.FACTOR.noise} in the factor, "
    f"{by.TOY_ERROR.noise} in the toy's error and {by.PENALTY_FSD.noise} in the true FSD. A run "
    "that diverged loses. A claim is not reproduced if any comparison is settled against it, and "
    "reproduced if all are settled for it. Otherwise it is not tested at this scale. Values are "
    "means, with the count of seeds in brackets. A claim about accuracy or forgetting can fail "
    "only with the authors' protocol. That counts wherever it was run, though a rival whose search "
    "included it counts at its best. Controls are "
    "not judged: none has no FSD term at all, and loss is the example's training loss."
)


def check_claims(studies: Sequence[Study]) -> pd.DataFrame:
    """`claims.csv`: a row for each rule of each claim."""
    return pd.DataFrame(
        {"claim": claim.key, "source": claim.source, "statement": claim.statement}
        | judge(rule, studies)._asdict()
        for claim in CLAIMS
        for rule in claim.rules
    )


def claims_table(claims: pd.DataFrame) -> TextTable:
    lines = [
        Line(
            "\n".join(filter(None, [row["dataset"], row["profile"]])),
            [
                row["rule"],
                row["measured"].replace("; ", "\n"),
                "\n".join(filter(None, [row["verdict"], row["reason"]])),
            ],
            False,
            f"{row['statement']} ({row['source']})",
        )
        for row in claims.to_dict("records")
    ]
    footnotes = [SHORTENED] if claims["measured"].str.contains("†").any() else []
    return TextTable(["Rule", "Measured", "Verdict"], lines, "Data", footnotes, prose=True)


def tally(claims: pd.DataFrame) -> str:
    counts = claims["verdict"].value_counts().sort_index(ascending=False)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
