"""Takes commands and code out of the README and the manual, so that tests run what readers are given."""

import re
import textwrap

from stock import HERE

ROOT = HERE.parents[1]
BLOCK = re.compile(r"^```[^\n]*\n(.*?)^```$|(?<=\n\n)((?: {4}[^\n]*\n)+)", re.DOTALL | re.MULTILINE)
"""A fenced block, or an indented one."""


def sample(page: str, containing: str) -> str:
    """The first block of a page that holds some text."""
    for fenced, indented in BLOCK.findall((ROOT / page).read_text()):
        if containing in fenced + indented:
            return textwrap.dedent(fenced + indented)
    raise AssertionError(f"{page} has no block with {containing!r}")
