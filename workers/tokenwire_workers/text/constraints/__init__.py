"""Which tokens a schema, regex, grammar or tool call allows next."""
