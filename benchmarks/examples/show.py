"""The saved outcomes, for the docs. It imports no framework."""

STACKS = {"trl": "examples-trl-1.9.0", "llamafactory": "llamafactory-0.9.5"}


def name_of(project: str) -> str:
    return f"examples/{project}"
