"""The columns of the raw tables."""

STUDY = ["profile", "dataset", "distance"]
"""Results are compared within one study only."""

METHOD = ["estimator", "label", "options", "headline"]

GROUP = [*STUDY, *METHOD]
"""Rows that differ in any of these are never averaged together."""

COMMON: dict[str, type] = {**dict.fromkeys(GROUP, str), "headline": bool, "seed": int}

REFERENCES = ("exact", "none")
"""What estimators are held against: all the data, and no penalty."""

ABLATION_INPUTS = {
    "real": "Real",
    "mixture": "Mixture",
    "gaussian": "Gaussian",
    "diagonal": "Diagonal Gaussian",
}
ABLATION_GATES = {"real": "Both real networks", "anchor": "The anchor's", "bernoulli": "Bernoulli"}

_PAIR = {"task": int, "lr": float, "steps": int, "true_fsd": float, "estimate": float}
_MAY_BE_UNDEFINED = ("spearman", "kendall", "band_spearman", "factor", "ratio", "penalty_fsd")

MEASURED: dict[str, dict[str, type]] = {
    "fidelity": _PAIR,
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
    "frontier": {
        **dict.fromkeys(_MAY_BE_UNDEFINED, float),
        "at_edge": bool,
        "nbytes": int,
        "anchor_nbytes": int,
        "gradient_seconds": float,
        "measuring_seconds": float,
        "reference_seconds": float,
        "processor": str,
    },
    "ablation": {"inputs": str, "gates": str, **_PAIR},
    "linearization": {
        "linearized": str,
        "step": float,
        "position": int,
        "layer": str,
        "change": float,
        "error": float,
    },
}

CHOICE = {"strength": float, "penalty_distance": str, "temperature": float}

SEQUENTIAL: dict[str, dict[str, type]] = {
    "continual": {
        "method": str,
        "scenario": str,
        "network": str,
        "tasks": int,
        "epochs": int,
        **CHOICE,
        "chosen_by": str,
        "at_edge": bool,
        "diverged": bool,
        "accuracy": float,
        "backward_transfer": float,
        "nbytes": int,
    },
    "continual_matrix": {
        "learned": int,
        "task": int,
        "accuracy": float,
        "nbytes": int,
        "datapoints": int,
    },
    "tuning": {"trial": int, **CHOICE, "screening": bool, "diverged": bool, "accuracy": float},
    "toy": {"kind": str, "task": int, "x": float, "y": float},
    "uncertainty": {"kind": str, "task": int, "x": float, "y": float, "value": float},
}
"""The tables of learning task after task. They are compared across data sets, not by study."""

REMOVALS: dict[str, dict[str, type]] = {
    "influence": {
        "method": str,
        "damping": float,
        "point": int,
        "true_influence": float,
        "estimate": float,
        "diverged": bool,
        "residual": float,
        "seconds": float,
        "base_lr": float,
    },
    "mislabels": {
        "method": str,
        "examples": int,
        "chains": int,
        "steps": int,
        "diverged": bool,
        "point": int,
        "rank": int,
    },
    "mislabel_checks": {"point": int, "corrupted": bool, "first_order": float, "full": float},
}
"""The tables of influence, which are gathered across data sets too."""

TIMINGS: dict[str, type] = {"work": str, "round": int, "seconds": float, "reference_seconds": float}
"""Single rounds of `cost`, which only `fsdbench compare` reads."""

TABLES = MEASURED | SEQUENTIAL | REMOVALS | {"timings": TIMINGS}


def may_be_blank(column: str, row: dict[str, str], table: str = "") -> bool:
    diverged = row.get("diverged", "").lower() == "true"
    if table in REMOVALS:
        optional = ("options", "true_influence", "residual", "base_lr", "chains", "steps", "full")
        return column in optional or (diverged and column in ("estimate", "point", "rank"))
    if table in SEQUENTIAL:
        joint = row.get("estimator", "").strip() == "joint"
        allowed = {
            ("continual", "chosen_by"): True,
            ("continual", "accuracy"): diverged,
            ("continual", "backward_transfer"): diverged or joint,
            ("continual", "nbytes"): diverged,
            ("continual_matrix", "accuracy"): joint,
            ("continual_matrix", "nbytes"): True,
            ("continual_matrix", "datapoints"): True,
            ("tuning", "accuracy"): diverged,
        }
        return column in ("options", *CHOICE) or allowed.get((table, column), False)
    measured = column in ("true_fsd", "accuracy", "test_accuracy")
    undefined = ("options", "paper_formula", "paper_nbytes", *_MAY_BE_UNDEFINED)
    return column in undefined or (diverged and measured)
