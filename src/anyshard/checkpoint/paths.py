"""Refuses URLs. As a path, `s3://bucket/run` would silently become a local folder named `s3:`."""

import os
import re

# pathlib leaves one slash of the two.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:/")


def refuse_url(path: str | os.PathLike[str]) -> None:
    if _URL.match(os.fsdecode(path)):
        raise ValueError(f"{path} is a URL, and anyshard takes only paths. `save` and `load` also take an open file")


def refuse_url_unless_local(path: str | os.PathLike[str]) -> None:
    """For reading, which goes on for a local folder of such a name."""
    if not os.path.exists(path):
        refuse_url(path)
