"""The command line that all the cost benchmarks share."""

import argparse


def repeats(description: str | None, usual: int, quick: int) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--repeats", type=int, default=usual, help=f"default: {usual}")
    parser.add_argument(
        "--quick", dest="repeats", action="store_const", const=quick, help=f"repeat {quick} times"
    )
    count: int = parser.parse_args().repeats
    if count < 1:
        parser.error("--repeats must be at least 1")
    return count
