"""The experiments. Each is a module of that name with a `Settings` dataclass and `plan`.

One that builds on others lists them in `USES`, and gets their settings as fields of its own. Those
in `LEARNING` and `REMOVING` have `plan_request` in place of `plan`, which sees the whole request.
"""

EXPERIMENTS = {
    "fidelity": "How close each estimate is to the true FSD (Figure 3a).",
    "minimization": "How low the true FSD stays with each estimate as the penalty (Figure 3b).",
    "cost": "Stored bytes, working memory, FLOPs and time.",
    "frontier": "Accuracy against memory and time, and where BGLN's error comes from.",
    "linearization": "Linearized activations against parameters (Figure 4, Appendix G).",
    "toy": "Functions learned on two small problems (Figure 1, and S-FSVI's uncertainty).",
    "continual": "Accuracy and memory when tasks are learned in turn (Tables 1, 2 and 8).",
    "influence": "Self-influence with each estimate as the FSD term, against the PBRF (Table 4).",
    "mislabels": "How soon a ranking by self-influence finds corrupted labels (Figure 6).",
}

REMOVING = ("influence", "mislabels")
"""These remove examples from one task, and take the distance that goes with its loss."""

CONTROLS = {
    "pbrf": (REMOVING, "Equation 12 on the training set. In influence, a second run of the truth."),
    "cg": (("influence",), "Conjugate gradients on the Gauss-Newton matrix."),
    "none": (REMOVING, "Equation 12 with no FSD term."),
    "loss": (REMOVING, "The example's training loss."),
    "random": (("mislabels",), "A random order."),
}
"""Their methods that are no estimators: the experiments that each is for, and what it is."""

LEARNING = ("toy", "continual", "tuning")
"""These take learners too. `tuning` is what `fsdbench tune` runs."""
