"""A checkpoint's tokenizer, or one of plain bytes."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from dsa_jax.text.decoders import ByteDecoder, Decoder, WindowDecoder

# A byte-level vocabulary spells each printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_OTHERS)}


class Tokenizer:
    def __init__(self, inner: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        """`config` is the content of tokenizer_config.json."""
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner
        self._byte_level = isinstance(inner.decoder, tokenizers.decoders.ByteLevel)
        self.bos, self.eos = (self._named(config.get(name)) for name in ("bos_token", "eos_token"))
        self._prefix = [self.bos] if config.get("add_bos_token") and self.bos is not None else []
        self._special = {i for i, token in inner.get_added_tokens_decoder().items() if token.special}
        self._special |= {token for token in (self.bos, self.eos) if token is not None}

    @classmethod
    def read(cls, folder: Path) -> "Tokenizer | None":
        path, config = folder / "tokenizer.json", folder / "tokenizer_config.json"
        if not path.exists():
            return None
        try:
            return cls(
                tokenizers.Tokenizer.from_file(str(path)), json.loads(config.read_bytes()) if config.exists() else {}
            )
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise ValueError(f"cannot read tokenizer.json or tokenizer_config.json in {folder}: {error}") from None

    @classmethod
    def of_bytes(cls) -> "Tokenizer":
        """Ids 0 to 255 are the bytes, 256 is BOS and 257 is EOS."""
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(BYTE_OF, []))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        bos, eos = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
        inner.add_special_tokens([bos, eos])
        return cls(inner, {"bos_token": bos, "eos_token": eos, "add_bos_token": True})

    def encode(self, text: str) -> list[int]:
        """With BOS if the post-processor or `add_bos_token` asks for it, unless the text brings its own."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode: character {error.start} is a lone surrogate") from None
        encoding = self._inner.encode_batch_fast([text])[0]  # Unlike `encode`, this lets other threads run.
        ids = encoding.ids
        if len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[0]:
            return ids[1:]
        return ids if ids[:1] == self._prefix else self._prefix + ids

    def decoder(self) -> Decoder:
        """It skips special tokens, and ids that the model has but the tokenizer lacks."""
        if self._byte_level:
            return ByteDecoder(lambda token: b"" if token in self._special else self._bytes(token))
        return WindowDecoder(self._inner, lambda i: i in self._special or self._inner.id_to_token(i) is None)

    def label(self, token: int) -> str:
        """One token on its own. Part of a character is written as OpenAI writes it: `bytes:\\xe4\\xb8`."""
        if not self._byte_level:
            return self._inner.id_to_token(token) or f"token_id:{token}"
        raw = self._bytes(token)
        try:
            return raw.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _bytes(self, token: int) -> bytes:
        spelling = self._inner.id_to_token(token) or ""
        try:
            return bytes(BYTE_OF[character] for character in spelling)
        except KeyError:  # Added tokens are spelled as they read.
            return spelling.encode()

    def _named(self, token: str | dict[str, Any] | None) -> int | None:
        content = token.get("content") if isinstance(token, dict) else token
        return self._inner.token_to_id(content) if content else None
