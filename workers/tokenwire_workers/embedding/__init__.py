"""Embedding and reranking models, which read an input once and generate nothing."""
