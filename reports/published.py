"""Numbers from "Efficient Parametric Approximations of Neural Network Function Space Distance"."""

FIGURE_4 = {
    "laftr": {"spearman": 0.9636, "kendall": 0.7919},
    "ntk": {"spearman": 0.8642, "kendall": 0.7171},
}
"""Appendix D, on Split CIFAR-100. The paper calls `laftr` "BGLN-S (coreset)" there."""
