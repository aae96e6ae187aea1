"""What a revision creates is open to the roles that could use the store before."""

import io

import psycopg
import pytest
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext

from chamvi_store_db.migrations import rights, runner
from tests.support.operators import operations, role_url, sql

RELATIONS = "CREATE TABLE old (n bigint); CREATE TABLE new (n bigint); CREATE SEQUENCE numbers"
WRITE = "INSERT INTO new VALUES (nextval('numbers')) RETURNING n"


def online(url, *names, **options):
    with operations(url) as op:
        rights.inherit(op, *names, **options)


def offline(url, *names):
    script = io.StringIO()
    options = {"as_sql": True, "literal_binds": True, "output_buffer": script}
    rights.inherit(Operations(MigrationContext.configure(**runner.OFFLINE, opts=options)), *names)
    sql(url, script.getvalue())


@pytest.mark.parametrize("inherit", [online, offline])
@pytest.mark.parametrize("grant", ["GRANT ALL ON old TO {}", "ALTER TABLE old OWNER TO {}"])
def test_a_writer_can_use_a_new_table_and_sequence(postgres, empty_url, inherit, grant):
    writer = role_url(postgres, empty_url, RELATIONS, grant)
    inherit(empty_url, "old", "new", "numbers")
    sql(empty_url, "ALTER SEQUENCE numbers OWNED BY new.n")
    assert sql(writer, WRITE) == [(1,)]


@pytest.mark.parametrize(("grant", "read_only"), [("SELECT", False), ("ALL", True)])
def test_a_reader_can_dump_them_and_change_neither(postgres, empty_url, grant, read_only):
    reader = role_url(postgres, empty_url, RELATIONS, f"GRANT {grant} ON old TO {{}}")
    online(empty_url, "old", "new", "numbers", read_only=read_only)
    assert sql(reader, "SELECT last_value, (SELECT count(*) FROM new) FROM numbers") == [(1, 0)]
    for statement in ("SELECT nextval('numbers')", "DELETE FROM new"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            sql(reader, statement)


def test_odd_roles_public_and_grant_options_are_carried_over(empty_url):
    sql(empty_url, f"""{RELATIONS}; CREATE ROLE "Odd %s :role'"; GRANT SELECT ON old TO PUBLIC""")
    sql(empty_url, """GRANT UPDATE ON old TO "Odd %s :role'" WITH GRANT OPTION""")
    online(empty_url, "old", "new")
    held = "SELECT (aclexplode(relacl)).* FROM pg_class WHERE relname = %s"
    assert set(sql(empty_url, held, ["new"])) == set(sql(empty_url, held, ["old"]))
