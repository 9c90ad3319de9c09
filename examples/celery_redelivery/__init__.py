"""A Celery worker dies after its write, and the broker hands the task to another worker."""
