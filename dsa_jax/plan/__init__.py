"""Whether a model fits some chips, from its config alone: `python -m dsa_jax.plan`."""

from dsa_jax.plan.planner import Plan, plan

__all__ = ["Plan", "plan"]
