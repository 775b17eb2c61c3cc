"""Decoding by another server, vLLM or llama-server, which is spoken to in token ids."""
