"""Real processes that start quickly: each is forked from a server that has imported the store."""

import multiprocessing

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["chamvi_store_db.asyncio", "psycopg"])
