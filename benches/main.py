"""Runs benchmark suites, then rewrites the tables and the chart of docs/performance.md."""

import argparse
import resource
import signal

import alone
import limits
import machine
import peers
import report
import scaling
from results import Results

SUITES = {suite.__name__.replace("_", "-"): suite for part in (peers, alone, scaling, limits) for suite in part.SUITES}


def main():
    listing = "\n".join(f"  {name:12} {suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        "benches/run", None, __doc__, f"suites:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--seconds", type=float, default=1, help="the length of a round; default: 1")
    parser.add_argument("--warm-up", type=float, default=15, help="seconds of load for each JVM; default: 15")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}; see --help")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    for name in arguments.suites or SUITES:
        results = Results(arguments.rounds, arguments.seconds, arguments.warm_up)
        SUITES[name](results)
        report.write(results.save(machine.hardware()))


if __name__ == "__main__":
    main()
