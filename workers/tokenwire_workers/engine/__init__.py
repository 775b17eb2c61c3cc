"""The loop that steps a decoder, and the state of each generation in it. Needs no torch."""
