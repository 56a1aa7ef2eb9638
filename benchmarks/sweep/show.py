"""The table of `docs/benchmarks.md`, from the saved results."""

from .. import markdown, results
from .plan import AGAINST, COLUMNS, STACKS, TUNINGS, judged

_NORM_PATCH = "grad_norm_shards"


def model_types() -> list[str]:
    return sorted({model_type for model_type, _ in judged()})


def _counts() -> tuple[int, int, int]:
    """Model types that are wrong on some layout: unpatched, that in the norm alone, and patched."""
    layouts = [(name, found) for (name, case), found in judged().items() if case != AGAINST]
    affected = {name for name, found in layouts if found["affected"]}
    beyond_the_norm = {
        name for name, found in layouts if found["affected"] and found["fixed_by"] != [_NORM_PATCH]
    }
    still_wrong = {name for name, found in layouts if found["still_wrong"]}
    return len(affected), len(affected - beyond_the_norm), len(still_wrong)


def _apart_from_transformers() -> str:
    found = (n for (n, case), each in judged().items() if case == AGAINST and each["still_wrong"])
    return ", ".join(f"`{name}`" for name in sorted(found)) or "none"


def summary() -> str:
    affected, in_the_norm, still_wrong = _counts()
    return (
        f"{len(model_types())} model types were judged. Without the patches, {affected} differ "
        f"from one rank on some layout, {in_the_norm} of them in the gradient norm alone. With the "
        f"patches, {still_wrong} differ."
    )


def headline() -> list[tuple[str, str]]:
    affected, in_the_norm, still_wrong = _counts()
    return [
        (
            f"Wrong on some layout, of {len(model_types())} model types, with configs that we "
            "wrote and the auxiliary losses forced on",
            f"{affected} unpatched, {in_the_norm} of them in the norm alone; {still_wrong} "
            f"patched. On one rank, {_apart_from_transformers()} still differ from transformers",
        )
    ]


def table() -> str:
    verdicts = judged()
    patches = sorted({patch for found in verdicts.values() for patch in found["fixed_by"]})
    letters = {patch: chr(ord("a") + number) for number, patch in enumerate(patches)}

    def cell(model_type: str, name: str) -> str:
        if not (found := verdicts.get((model_type, name))):
            return "n/a"
        fixed = "".join(letters[patch] for patch in found["fixed_by"])
        text = fixed or ("?" if found["affected"] else "✓")
        return ("**differs**" if found["still_wrong"] else text) + STACKS[found["stack"]]

    rows = (
        (
            f"`{model_type}`",
            *(" / ".join(cell(model_type, f"{c} {tuning}") for tuning in TUNINGS) for c in COLUMNS),
            cell(model_type, AGAINST),
        )
        for model_type in model_types()
    )
    key = ", ".join(f"**{letter}** `{patch}`" for patch, letter in letters.items())
    return f"{markdown.table(('Model type', *COLUMNS, AGAINST), rows)}\n\n{key}"


def sources() -> str:
    names = (f"sweep/{stack}" for stack in STACKS)
    return "\n\n".join(markdown.source(results.load(name), name) for name in names)
