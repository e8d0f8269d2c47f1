"""The HTTP server. Nothing else imports it, so `LLM` works without its packages."""
