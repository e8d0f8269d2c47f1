"""One short file a family. A model is built abstract; `dsa_jax.checkpoint` fills it."""

from dsa_jax.config import Config, MlaConfig, V4Config
from dsa_jax.layers.params import Precision
from dsa_jax.models.base import Model
from dsa_jax.models.deepseek_v3 import DeepseekV3
from dsa_jax.models.deepseek_v4 import DeepseekV4
from dsa_jax.models.division import check, exchange_bytes
from dsa_jax.sharding import ONE_DEVICE, Parallel

__all__ = ["Model", "build", "exchange_bytes"]


def build(config: Config, precision: Precision, parallel: Parallel = ONE_DEVICE, draft: bool = False) -> Model:
    """`draft` adds the checkpoint's MTP block."""
    check(config, parallel)
    if isinstance(config, V4Config):
        return DeepseekV4(config, precision)
    assert isinstance(config, MlaConfig)
    return DeepseekV3(config, precision)
