"""Hands out the cache's pages, and keeps those that are no longer in use for later prompts that start alike.

Kept pages form a tree: a page's parent holds the tokens before its own. Whoever uses a page uses all its ancestors,
and lets go of those last. So the page that has been idle longest is a leaf, and can be taken for other tokens.

A part of a page is reused only up to one of the cuts that its writer has named, such as the start of a message.
Otherwise a caller could read another's prompt, by finding the token that adds one to its count of reused tokens.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from anyshard.decoder import PAGE_TOKENS

Tokens = tuple[int, ...]


@dataclass(eq=False)
class Page:
    number: int
    users: int = 1
    # These are set while it is in the tree.
    tokens: Tokens = ()
    cuts: set[int] = field(default_factory=set)
    parent: "Page | None" = field(default=None, repr=False)
    children: dict[Tokens, "Page"] = field(default_factory=dict, repr=False)
    children_by_start: dict[Tokens, dict["Page", None]] = field(default_factory=dict, repr=False)  # up to each cut


class Prefix(NamedTuple):
    """The start of a sequence that the cache holds: whole pages, and then the first tokens of one more."""

    pages: list[Page]
    partial_page: Page | None
    tokens: int


class PagePool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._created = 0
        self._free: list[int] = []
        self._idle: OrderedDict[Page, None] = OrderedDict()  # kept pages with no user, the oldest first

    @property
    def available(self) -> int:
        return self.capacity - self._created + len(self._free) + len(self._idle)

    def allocate(self) -> Page:
        """A page to write to. One must be available."""
        if self._free:
            return Page(self._free.pop())
        if self._created < self.capacity:
            self._created += 1
            return Page(self._created - 1)
        return Page(self.reopen(next(iter(self._idle))).number)

    def reopen(self, page: Page) -> Page:
        """Takes an idle leaf out of the tree, so that more can be written after its tokens."""
        assert page.parent is not None and not page.children
        del self._idle[page], page.parent.children[page.tokens]
        by_start = page.parent.children_by_start
        for start in (page.tokens[:cut] for cut in page.cuts):
            del by_start[start][page]
            if not by_start[start]:
                del by_start[start]
        return Page(page.number, cuts=page.cuts)

    def use(self, page: Page) -> Page:
        page.users += 1
        self._idle.pop(page, None)
        return page

    def release(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):
            page.users -= 1
            if page.users == 0 and page.parent is None:
                self._free.append(page.number)
            elif page.users == 0:
                self._idle[page] = None

    def keep(self, page: Page, parent: Page, tokens: Tokens, cuts: Iterable[int]) -> Page:
        """Puts a page that will not be written again into the tree. Returns it, or a twin that was there first."""
        cuts = {cut for cut in (*page.cuts, *cuts, len(tokens)) if cut <= len(tokens)}
        if twin := parent.children.get(tokens):
            self.release([page])
            page = self.use(twin)
        else:
            page.tokens, page.parent, page.cuts = tokens, parent, set()
            parent.children[tokens] = page
        page.cuts |= cuts
        for cut in cuts:
            parent.children_by_start.setdefault(tokens[:cut], {})[page] = None
        return page


def find_prefix(root: Page, tokens: Sequence[int], most: int) -> Prefix:
    """The longest start of these tokens that a tree offers, cut down to `most` tokens."""
    pages: list[Page] = []
    while True:
        parent, start = pages[-1] if pages else root, len(pages) * PAGE_TOKENS
        rest = tuple(tokens[start : start + PAGE_TOKENS])
        if start + PAGE_TOKENS > most or rest not in parent.children:
            break
        pages.append(parent.children[rest])
    for length in range(len(rest), 0, -1) if most > start else ():
        if holders := parent.children_by_start.get(rest[:length]):
            shared = min(length, most - start)
            return Prefix(pages, parent.children.get(rest[:shared]) or next(reversed(holders)), start + shared)
    return Prefix(pages, None, start)
