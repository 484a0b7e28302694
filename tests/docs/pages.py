"""The manual's pages, as their code blocks, links and anchors."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
TOPICS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *TOPICS]


@dataclass(frozen=True)
class Block:
    label: str  # What follows the opening fence.
    line: int  # Of that fence.
    text: str


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def blocks(page):
    return [Block(x.info, x.map[0] + 1, x.content) for x in _tokens(page) if x.type == "fence"]


def links(page):
    """The address of each link and picture."""
    inline = [x for token in _tokens(page) for x in token.children or ()]
    return [x.attrs[key] for x in inline for key in ("href", "src") if key in x.attrs]


def anchors(page):
    """GitHub's name for each heading."""
    seen, names = Counter(), set()
    for opening, heading in pairwise(_tokens(page)):
        if opening.type == "heading_open":
            text = "".join(x.content for x in heading.children)
            name = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            names.add(f"{name}-{seen[name]}" if seen[name] else name)
            seen[name] += 1
    return names


def commands(block):
    """Each command of a shell block, as its text and its words. It may span several lines."""
    text = ""
    for line in block.text.replace("\\\n", "").splitlines(keepends=True):
        text += line
        try:
            words = shlex.split(text, comments=True)
        except ValueError:  # A quotation goes on in the next line.
            continue
        if words:
            yield text, words
        text = ""
    assert not text, f"a quotation is not closed in the block at line {block.line}"
