"""A builder is a whole algorithm: its tables, adder, dataset, learner, policy and actor."""

from acmekit.builders.base import Builder
from acmekit.builders.config import LearnerConfig, ReplayConfig
from acmekit.builders.dqn import DQNBuilder, DQNConfig
from acmekit.builders.impala import IMPALABuilder, IMPALAConfig
from acmekit.builders.maddpg import MADDPGBuilder, MADDPGConfig
from acmekit.builders.r2d2 import R2D2Builder, R2D2Config
from acmekit.builders.sac import SACBuilder, SACConfig
from acmekit.builders.wrappers import SecondTableBuilder, WrapperBuilder
from acmekit.settings import setting

__all__ = [
    "Builder",
    "DQNBuilder",
    "DQNConfig",
    "IMPALABuilder",
    "IMPALAConfig",
    "LearnerConfig",
    "MADDPGBuilder",
    "MADDPGConfig",
    "R2D2Builder",
    "R2D2Config",
    "ReplayConfig",
    "SACBuilder",
    "SACConfig",
    "SecondTableBuilder",
    "WrapperBuilder",
    "setting",
]
