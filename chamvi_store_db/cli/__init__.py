"""The `chamvi-store` command."""


def main() -> None:
    from chamvi_store_db.cli.commands import app

    app(prog_name="chamvi-store")
