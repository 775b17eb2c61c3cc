"""Being a member of the pool: the Celery worker, its attempts and its heartbeat."""
