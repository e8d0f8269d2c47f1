"""Text to ids and back: tokenizers, chat prompts, reply parsers and grammars."""
