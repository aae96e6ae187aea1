"""A checkout's Alembic environment is the one that ships in the package."""

from chamvi_store_db.migrations import environment

environment.run()
