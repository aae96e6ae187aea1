"""Gives what a revision creates the owner and the grants of a table that was already there."""

from alembic.operations import Operations

# The server does the work, so that a script made with `--sql` does it too. A sequence has rights of its own:
# a writer needs USAGE for `nextval`, and a reader needs SELECT for `pg_dump`.
_INHERIT = """DO $$
DECLARE
    source regclass := '{source}';
    owner oid := (SELECT relowner FROM pg_class WHERE oid = source);
    heir record;
    held record;
BEGIN
    FOR heir IN
        SELECT oid, relowner, relkind FROM pg_class WHERE oid = ANY (ARRAY[{heirs}]::regclass[])
    LOOP
        IF heir.relowner <> owner THEN
            EXECUTE format('ALTER TABLE %s OWNER TO %s', heir.oid::regclass, owner::regrole);
        END IF;
        FOR held IN
            SELECT CASE WHEN heir.relkind <> 'S' OR privilege_type = 'SELECT' THEN privilege_type
                        WHEN privilege_type IN ('INSERT', 'UPDATE') THEN 'USAGE' END AS privilege,
                   CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS grantee,
                   CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END AS grant_option
            FROM pg_class, aclexplode(relacl)
            WHERE oid = source AND grantee <> owner{only}
        LOOP
            CONTINUE WHEN held.privilege IS NULL;
            EXECUTE format('GRANT %s ON %s TO %s %s',
                           held.privilege, heir.oid::regclass, held.grantee, held.grant_option);
        END LOOP;
    END LOOP;
END $$"""


def inherit(op: Operations, source_table: str, *relations: str, read_only: bool = False) -> None:
    """Whoever may use `source_table` may use these tables, views and sequences in the same way.

    The names are SQL, and never a user's text. Call this before `ALTER SEQUENCE ... OWNED BY`, which needs
    the sequence and its table to have one owner. `read_only` passes on no right but SELECT.
    """
    heirs = ", ".join(f"'{name}'" for name in relations)
    only = " AND privilege_type = 'SELECT'" if read_only else ""
    op.execute(_INHERIT.format(source=source_table, heirs=heirs, only=only))
