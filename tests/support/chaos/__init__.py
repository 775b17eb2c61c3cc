"""Streams without pause through a cluster that is broken again and again, by a seeded plan."""
