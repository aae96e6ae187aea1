"""`make bench`: prints Markdown tables. `ARGS=all` runs every part, and `ARGS=--help` lists them."""

import argparse
import importlib

from chamvi_store_db.testing.postgres import Postgres

PARTS = ("peers", "calls", "shapes", "queue", "scale", "conversations", "workers", "commands")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks")
    parser.add_argument("parts", nargs="*", default="peers", choices=(*PARTS, "all"))
    parser.add_argument("--chart", metavar="FILE", help="draw the ratios against peers into this SVG file")
    arguments = parser.parse_args()
    parts = [arguments.parts] if isinstance(arguments.parts, str) else arguments.parts
    with Postgres(tcp=True) as server:  # PostgreSQL's defaults, so fsync is on
        for name in PARTS if "all" in parts else parts:
            results = importlib.import_module(f"tests.benchmarks.{name}").main(server)
            if name == "peers" and arguments.chart:
                importlib.import_module("tests.benchmarks.chart").draw(results, arguments.chart)


if __name__ == "__main__":
    main()
