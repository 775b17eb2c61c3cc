"""The worker: a Celery task per generation, and one engine. Run it with `tokenwire worker`."""
