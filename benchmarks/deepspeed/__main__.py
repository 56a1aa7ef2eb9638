"""Try each setting on releases of DeepSpeed, unpatched and patched, and save what was found.

Exits with 1 if a patched step is wrong, if a right one changes, if a patch warns, or if a patch
acts on other releases than those that it declares.
"""

import argparse
import multiprocessing
import sys

from stacks.deepspeed_releases import RELEASES, edges, folder_of


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("releases", nargs="*", help="by default, all")
    parser.add_argument("--edges", action="store_true", help="only those at the ends of a range")
    parser.add_argument("--no-save", action="store_true", help="only judge")
    parser.add_argument("--folders", action="store_true", help="only print those that are needed")
    arguments = parser.parse_args()
    if unknown := sorted({*arguments.releases} - {*RELEASES}):
        parser.error(f"unknown {', '.join(unknown)}; there are {', '.join(RELEASES)}")
    releases = arguments.releases or (edges() if arguments.edges else RELEASES)
    folders = [f".venv/releases/{folder_of(each).name}" for each in releases]
    if arguments.folders:
        print(*folders)
        return 0
    if not all(folder_of(each).is_dir() for each in releases):
        sys.exit(f"first run: make {' '.join(folders)}")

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
