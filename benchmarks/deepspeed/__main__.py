"""Try each setting on releases of DeepSpeed, unpatched and patched, and save what was found.

Exits with 1 if a patched step is wrong, if a right one changes, if a patch warns, or if a patch
acts on other releases than those that it declares.
"""

import argparse
import multiprocessing
import sys

from stacks.deepspeed_releases import RELEASES, edges, folder_of
from stacks.install import install_pins


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("releases", nargs="*", help="by default, all")
    parser.add_argument("--edges", action="store_true", help="only those at the ends of a range")
    parser.add_argument("--no-save", action="store_true", help="only judge")
    arguments = parser.parse_args()
    if unknown := sorted({*arguments.releases} - {*RELEASES}):
        parser.error(f"unknown {', '.join(unknown)}; there are {', '.join(RELEASES)}")
    releases = arguments.releases or (edges() if arguments.edges else RELEASES)
    for release in releases:
        install_pins(folder_of(release), {"deepspeed": release})

    from .measure import measure, preload  # it imports torch

    preload(releases[0])
    failed = []
    for release in releases:  # a process can import only one
        process = multiprocessing.get_context("fork").Process(
            target=measure, args=(release, not arguments.no_save)
        )
        process.start()
        process.join()
        failed += [release] * bool(process.exitcode)
    print(f"FAILED on {', '.join(failed)}" if failed else "Every patched step is right.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
