"""What runs inside a worker: fetching, collating, seeding and the error policy."""
