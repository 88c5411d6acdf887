"""The experiments. Each is a module of that name with a `Settings` dataclass and `plan`."""

EXPERIMENTS = {
    "fidelity": "How close each estimate is to the true FSD (Figure 3a).",
    "minimization": "How low the true FSD stays with each estimate as the penalty (Figure 3b).",
    "cost": "Stored bytes, working memory, FLOPs and time.",
}
