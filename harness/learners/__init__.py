"""Continual learners other than "an estimator as the penalty". Any module here may register one."""

from fsdbench.harness.learners.interface import LEARNERS, Learner, Scenario, register_learner

__all__ = ["LEARNERS", "Learner", "Scenario", "register_learner"]
