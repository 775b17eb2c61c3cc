"""Who may call: keys, the tokens minted from them, and origins."""
