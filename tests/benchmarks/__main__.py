"""`make bench`: prints Markdown tables. `ARGS=all` runs every part, and `ARGS=--help` lists them."""

import argparse
import importlib

from chamvi_store_db.testing.postgres import Postgres
from tests.benchmarks.rounds import LOOPS

PARTS = (
    "peers",
    "calls",
    "shapes",
    "queue",
    "scale",
    "conversations",
    "workers",
    "crowds",
    "tenants",
    "commands",
    "connections",
    "langgraph_invoke",
    "sessions",
)


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks")
    parser.add_argument("parts", nargs="*", default="peers", choices=(*PARTS, "all"))
    peers = parser.add_argument_group("the table of peers")
    peers.add_argument("--only", metavar="TEXT", action="append", help="the rows with this in their name")
    peers.add_argument("--cpu", action="store_true", help="also print each side's CPU time")
    peers.add_argument("--loop", choices=LOOPS, default="uvloop", help="the event loop of every side")
    peers.add_argument(
        "--seconds", type=float, default=5, help="a row plays this long, and three rounds at least"
    )
    either = peers.add_mutually_exclusive_group()
    either.add_argument("--ours", action="store_true", help="time only our side, with its CPU time")
    either.add_argument("--chart", metavar="FILE", help="draw the ratios into this SVG file")
    return vars(parser.parse_args())


def main():
    options = parse()
    parts, chart = options.pop("parts"), options.pop("chart")
    parts = [parts] if isinstance(parts, str) else parts
    # Otherwise PostgreSQL's defaults, so fsync is on. All the sides of a row keep their connections open.
    with Postgres({"max_connections": 200}, tcp=True) as server:
        for name in PARTS if "all" in parts else parts:
            part = importlib.import_module(f"tests.benchmarks.{name}")
            results = part.main(server, **options) if name == "peers" else part.main(server)
            if name == "peers" and chart:
                importlib.import_module("tests.benchmarks.chart").draw(results, chart)


if __name__ == "__main__":
    main()
