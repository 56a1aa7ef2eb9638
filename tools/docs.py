"""Fill the generated blocks of the README and the docs: `make docs`.

A block lies between `<!-- MODULE:NAME -->` and `<!-- end -->`, and holds what the function NAME of
that module returns. Those read the patches' declarations, the catalogue or the saved results.
"""

import argparse
import importlib
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
_BLOCK = re.compile(
    r"^(?P<start><!-- (?P<module>[\w.]+):(?P<name>\w+) -->\n).*?^(?P<end><!-- end -->)", re.M | re.S
)


def pages() -> Iterator[Path]:
    yield from (ROOT / "README.md", ROOT / "CHANGELOG.md")
    yield from sorted((ROOT / "docs").rglob("*.md"))


def anchor(heading: str) -> str:
    """As GitHub names a section."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def filled(text: str) -> str:
    def fill(block: re.Match[str]) -> str:
        content = getattr(importlib.import_module(block["module"]), block["name"])()
        return f"{block['start']}\n{content.strip()}\n\n{block['end']}"

    return _BLOCK.sub(fill, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, default=[*pages()])
    for page in parser.parse_args().pages:
        old = page.read_text("utf-8")
        if (new := filled(old)) != old:
            page.write_text(new, "utf-8")
            print(f"rewrote {page.resolve().relative_to(ROOT)}")


if __name__ == "__main__":
    main()
