"""MADDPG (Lowe et al., 2017), with MATD3's twin critics and delayed policies (Ackermann et al., 2019) as options."""

from acmekit.builders.maddpg.builder import MADDPGBuilder
from acmekit.builders.maddpg.config import MADDPGConfig

__all__ = ["MADDPGBuilder", "MADDPGConfig"]
