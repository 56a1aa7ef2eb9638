import re

_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def code_blocks(page):
    """Each one's language and text."""
    return _FENCED.findall(page.read_text("utf-8"))


def prose(page):
    return _FENCED.sub("", page.read_text("utf-8"))


def shows(printed, excerpt):
    """A line of `...` in the excerpt stands for any lines."""
    return re.search(".*".join(map(re.escape, excerpt.split("...\n"))), printed, re.S)
