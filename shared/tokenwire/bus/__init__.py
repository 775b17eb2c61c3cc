"""Everything that gateways and workers say to each other, all of it through Redis."""
