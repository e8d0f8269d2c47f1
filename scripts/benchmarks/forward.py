"""Index scores from a forward pass: a real config's first indexer, with dummy weights, on a Zipf-distributed prompt."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dsa_jax import models
from dsa_jax.attention.batch import Batch
from dsa_jax.attention.caches import Caches
from dsa_jax.attention.paged import PagedAttention
from dsa_jax.config.parser import parse_config
from dsa_jax.distributed.mesh import make_mesh
from dsa_jax.kv_cache import specs
from dsa_jax.kv_cache.specs import PAGE_SIZE
from dsa_jax.layers.params import Precision
from dsa_jax.model_loader import checkpoint
from dsa_jax.presets import PRESETS
from pallas_kernels.dispatch import gpu, on_tpu, tpu_generation
from pallas_kernels.indexer import sm80, sm90, tpu
from pallas_kernels.rows import Rows


class _KeepsScores(PagedAttention):
    def select(self, cache: specs.Cache, q: Rows, weights: Array, k: int) -> Array:
        values, scaled = q.index_queries(cache.kind.format, weights)
        visible = self._visible(cache.kind)
        pages = self._query_pages(cache)
        on_gpu = sm90 if gpu().is_hopper else sm80
        kernels = tpu if tpu_generation() else on_gpu
        self.scores = kernels.index_logits(values, *self.caches[cache], scaled, visible, pages)
        return super().select(cache, q, weights, k)


def forward_scores(name: str, context: int, chunk: int) -> Array:
    """Those of the prompt's last chunk."""
    layers = 3 if "V4" in name else 1
    config = parse_config(PRESETS[name], {"num_hidden_layers": layers, "n_routed_experts": 32})
    precision = Precision(jnp.dtype(jnp.bfloat16), tpu=on_tpu())
    model = models.build(config, precision)
    checkpoint.randomise(model, make_mesh(), progress=False)
    pages = context // PAGE_SIZE
    shapes = Caches.abstract(model.caches(), pages=pages + 1, slots=2)
    caches = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    @jax.jit
    def step(model: models.Model, caches: Caches, batch: Batch) -> tuple[Caches, Array]:
        attention = _KeepsScores(batch, caches)
        model(attention)
        return caches, attention.scores

    # Common tokens recur, as in text, which brings scores close together.
    prompt = np.random.default_rng(0).zipf(1.1, context) % config.vocab_size
    for start in range(0, context, chunk):
        positions = start + np.arange(chunk)
        batch = Batch(
            tokens=prompt[positions],
            positions=positions,
            requests=np.zeros(chunk, int),
            starts=np.array([start]),
            lengths=np.array([start + chunk]),
            slots=np.array([1]),
            page_table=1 + np.arange(pages)[None],
        )
        caches, scores = step(model, caches, batch)
    return jax.device_put(scores, jax.devices()[0])
