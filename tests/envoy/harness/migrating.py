"""The examples of docs/migrating.md, so that tests run what the page shows."""

import re

from .config import ROOT

PAGE = (ROOT / "docs/migrating.md").read_text(encoding="utf-8")


def examples(heading):
    """The code blocks under a heading. The last is the policy."""
    [section] = [text for text in re.split(r"(?m)^##+ ", PAGE) if text.startswith(f"{heading}\n")]
    return re.findall(r"(?s)```\w+\n(.*?)```", section)
