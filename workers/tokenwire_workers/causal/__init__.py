"""Left-to-right decoding: the decoder, its scheduler and the pages of the KV cache."""
