"""Turns requests into steps. `request`, `pages` and `scheduler` know nothing of JAX."""
