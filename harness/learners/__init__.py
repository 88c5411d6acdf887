"""Continual learners other than "an estimator as the penalty". Each is loaded on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from fsdbench.harness.learners.interface import Learner

LEARNERS = {
    "finetune": "bounds:Finetune",
    "joint": "bounds:Joint",
    "online-ewc": "online_ewc:OnlineEwc",
    "si": "si:SynapticIntelligence",
    "osla": "osla:Osla",
    "vcl": "vcl:Vcl",
    "vcl-coreset": "vcl:VclCoreset",
    "fromp": "fromp:Fromp",
    "frcl": "frcl:Frcl",
    "var-gp": "var_gp:VarGp",
    "s-fsvi": "s_fsvi:SFsvi",
}
"""By name: the module and the class."""


def learner_kind(name: str) -> "type[Learner]":
    module, _, kind = LEARNERS[name].partition(":")
    return cast("type[Learner]", getattr(import_module(f"{__name__}.{module}"), kind))
