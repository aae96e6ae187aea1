"""A real PgBouncer in transaction mode, in front of a throwaway server."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import make_url

from tests.support.operators import wait_until

PROGRAM = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
_PORT = 6432  # only part of the socket's name
_SETTINGS = """
[databases]
* = host={server.folder} port={server.port} user={server.user}
[pgbouncer]
listen_port = {port}
unix_socket_dir = {folder}
auth_type = any
pool_mode = transaction
default_pool_size = {size}
; Each transaction gets another session than the last, so that any reliance on one shows.
server_round_robin = 1
"""
# Stops the pooler at the end of its input, which comes however the tests end.
_KEEPER = '"$0" -q "$1" & read _; kill -9 $!; wait'


@contextmanager
def pgbouncer(server, direct, *, size=3):
    """The URL of the same database as `direct`, through a pooler that has `size` sessions."""
    with tempfile.TemporaryDirectory(prefix="pgbouncer-", dir=server.folder) as name:
        folder, owner, user = Path(name), server.folder.stat(), {}
        if os.geteuid() == 0:  # PgBouncer refuses to run as root
            os.chown(folder, owner.st_uid, owner.st_gid)
            user = {"user": owner.st_uid, "group": owner.st_gid}
        settings = folder / "pgbouncer.ini"
        settings.write_text(_SETTINGS.format(server=server, folder=folder, port=_PORT, size=size))
        with subprocess.Popen(["/bin/sh", "-c", _KEEPER, PROGRAM, settings], stdin=subprocess.PIPE, **user):
            wait_until((folder / f".s.PGSQL.{_PORT}").exists)
            yield make_url(direct).set(query={"host": name, "port": str(_PORT)})
