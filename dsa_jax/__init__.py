"""A pure-JAX engine for sparse-attention language models: DeepSeek-V3.2, V4 and GLM-5."""

from dsa_jax.engine.outputs import ChatReply, Completion
from dsa_jax.engine.sampling_params import SamplingParams
from dsa_jax.llm import LLM

__all__ = ["LLM", "ChatReply", "Completion", "SamplingParams"]
