"""What Alembic runs, given `script_location = chamvi_store_db:migrations`."""

from chamvi_store_db.migrations import environment

environment.run()
