"""Whose a job is: limits, usage, lists, webhooks, spans and metrics."""
