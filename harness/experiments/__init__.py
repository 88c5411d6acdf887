"""The experiments. Each is a module of that name with a `Settings` dataclass and `plan`.

One that builds on others lists them in `USES`, and gets their settings as fields of its own.
"""

EXPERIMENTS = {
    "fidelity": "How close each estimate is to the true FSD (Figure 3a).",
    "minimization": "How low the true FSD stays with each estimate as the penalty (Figure 3b).",
    "cost": "Stored bytes, working memory, FLOPs and time.",
    "frontier": "Accuracy against memory and time, and where BGLN's error comes from.",
    "linearization": "Linearized activations against parameters (Figure 4, Appendix G).",
}
