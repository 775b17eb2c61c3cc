"""A thinking block's signature, which carries the thinking to the next turn if it isn't shown."""

from base64 import b64decode, b64encode

_PREFIX = "dG9rZW53aXJl"  # so that the whole is base64, as Anthropic's are


def signature_with(thinking: str) -> str:
    return _PREFIX + b64encode(thinking.encode()).decode()


def thinking_in(signature: str) -> str:
    """Empty for another server's signature, and for a damaged one."""
    try:
        return (
            b64decode(signature[len(_PREFIX) :]).decode() if signature.startswith(_PREFIX) else ""
        )
    except ValueError:
        return ""
