"""The methods of the influence experiments that are no estimators."""

from fsdbench.harness.planning.methods import Control


class Pbrf(Control):
    """Equation 12 on the training set. In influence, a second run of the truth."""

    name = "pbrf"
    keeps_examples = True


class ConjugateGradients(Control):
    """Conjugate gradients on the Gauss-Newton matrix."""

    name = "cg"
    keeps_examples = True


class NoFsd(Control):
    """Equation 12 with no FSD term."""

    name = "none"


class TrainingLoss(Control):
    """The example's training loss."""

    name = "loss"


class RandomOrder(Control):
    """A random order."""

    name = "random"
