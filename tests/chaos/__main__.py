"""Runs workers under faults, then checks what they were told against what is stored."""

import argparse
import sys
import time

from tests.chaos.checker import violations
from tests.chaos.cluster import FAULTS, run_chaos

# The faults that take no time to recover from come more often.
MIX = FAULTS + ("kill", "freeze") * 2 + ("terminate", "lose_replies") * 2
FIGURES = {
    "deliveries acknowledged": "enqueued",
    "claims": "claimed",
    "writes of progress acknowledged": "recorded",
    "steps run": "ran",
    "answers accepted": "answered",
    "runs resumed from a checkpoint": "loaded",
    "calls refused to a replaced worker": "refused",
    "calls that failed with the database": "failed",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000, help="at least this many (default: 10000)")
    parser.add_argument("--seed", type=int, default=1)
    options, started = parser.parse_args(), time.monotonic()

    def report(fault, runs):
        print(f"{time.monotonic() - started:5.0f} s {runs:7,} runs  {fault}", flush=True)

    faults, told, stored = run_chaos(
        options.runs, options.seed, faults=MIX, pace=80, backlog=200, report=report
    )
    completed = sum(run.status == "completed" for run in stored.runs.values())
    print(f"\nSeed {options.seed}: {completed:,} runs completed in {time.monotonic() - started:.0f} s")
    print("Faults:", ", ".join(f"{fault} {faults[fault]}" for fault in FAULTS))
    for label, event in FIGURES.items():
        print(f"{len(told[event]):8,} {label}")
    print(f"{sum(bool(run.trigger.parent) for run in stored.runs.values()):8,} children")
    print(f"{max(entry.calls for entry in told['pulse']):8,} calls at once in one process, at the most")
    print(f"{len(told['batch']):8,} batches")
    print(f"{sum(entry.served for entry in told['batch']):8,} calls that a batch served")
    print(f"{sum(entry.is_unknown for entry in told['batch']):8,} batches whose outcome was unknown")
    found = violations(told, stored)
    print()
    for guarantee, cases in found.items():
        print(f"{len(cases):8,} {guarantee}", *cases[:3])
    return int(any(found.values()))


if __name__ == "__main__":
    sys.exit(main())
