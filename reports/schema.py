"""The columns of the raw tables."""

STUDY = ["profile", "dataset", "distance"]
"""Results are compared within one study only."""

METHOD = ["estimator", "label", "options", "headline"]

GROUP = [*STUDY, *METHOD]
"""Rows that differ in any of these are never averaged together."""

COMMON: dict[str, type] = {**dict.fromkeys(GROUP, str), "headline": bool, "seed": int}

MEASURED: dict[str, dict[str, type]] = {
    "fidelity": {"task": int, "lr": float, "steps": int, "true_fsd": float, "estimate": float},
    "minimization": {
        "strength": float,
        "steps": int,
        "true_fsd": float,
        "accuracy": float,
        "test_accuracy": float,
        "diverged": bool,
        "target_accuracy": float,
    },
    "cost": {
        "nbytes": int,
        "anchor_nbytes": int,
        "paper_formula": str,
        "paper_nbytes": int,
        "cache_nbytes": int,
        "working_nbytes": int,
        "fit_peak_nbytes": int,
        "value_flops": int,
        "gradient_flops": int,
        "fit_seconds": float,
        "value_seconds": float,
        "gradient_seconds": float,
        "reference_seconds": float,
        "threads": int,
        "processor": str,
    },
}


def may_be_blank(column: str, row: dict[str, str]) -> bool:
    diverged = row.get("diverged", "").lower() == "true"
    measured = column in ("true_fsd", "accuracy", "test_accuracy")
    return column in ("options", "paper_formula", "paper_nbytes") or (diverged and measured)
