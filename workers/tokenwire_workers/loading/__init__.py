"""A checkpoint's metadata, tokenizer and weights, and the hardware that they go on."""
