"""Prompts for load tests."""

import random

# Common enough to be one token each in most vocabularies.
_TEXT = """
time year people way day man thing woman life child world school state family student group
country problem hand part place case week company system program question work night point home
water room mother area money story fact month book eye job word business side kind head house
service friend father power hour game line end member law car city name team minute idea body
"""
WORDS = _TEXT.split()


def random_prompt(tokens: int, rng: random.Random) -> str:
    """Prompts differ from their first words on, so no server gains from a prefix cache."""
    return " ".join(rng.choices(WORDS, k=tokens))
