"""Judge the jobs of the stack that is on the path."""

import argparse

import stacks

from .. import results
from .plan import SEEDS, job_on
from .verdict import verdict_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=SEEDS)
    parser.add_argument("stack")
    parser.add_argument("seeds", nargs="*", type=int, help="only these, and save nothing")
    given = parser.parse_args()
    found = {}
    for seed in given.seeds or SEEDS[given.kind][given.stack]:
        job = job_on(given.stack, seed)
        found[seed] = {"job": str(job), **verdict_of(job)._asdict()}
        print(f"seed {seed}: {found[seed]}", flush=True)
    if not given.seeds:
        is_deepspeed = "deepspeed" in stacks.pinned_in(given.stack)
        packages = ("torch", "deepspeed", "transformers") if is_deepspeed else results.FRAMEWORKS
        results.save(f"generated/{given.kind}/{given.stack}", found, packages)


if __name__ == "__main__":
    main()
