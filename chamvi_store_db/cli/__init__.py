"""The `chamvi-store` command."""


def main() -> None:
    from chamvi_store_db.cli.process import run

    raise SystemExit(run())
