"""The gateway: relays generations to clients. Run it with `tokenwire gateway`."""
