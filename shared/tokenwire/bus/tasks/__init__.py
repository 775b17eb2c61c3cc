"""Celery: a queue for each worker, and a task for each attempt."""
