"""Hands out the cache's pages, and keeps those that are no longer in use for later prompts that start alike.

Kept pages form a tree: a page's parent holds the tokens before its own. Whoever uses a page uses all its ancestors,
and lets go of those last. So the page that has been idle longest is a leaf, and can be taken for other tokens.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from anyshard.decoder import PAGE_TOKENS

Tokens = tuple[int, ...]


@dataclass(eq=False)
class Page:
    number: int
    users: int = 1
    # Its tokens, and the dict that finds it by them, if it is in the tree.
    tokens: Tokens = ()
    siblings: dict[Tokens, "Page"] | None = field(default=None, repr=False)
    children: dict[Tokens, "Page"] = field(default_factory=dict, repr=False)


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
        return self.reopen(next(iter(self._idle)))

    def reopen(self, page: Page) -> Page:
        """Takes an idle leaf out of the tree, to be written to."""
        assert page.siblings is not None and not page.children
        del self._idle[page], page.siblings[page.tokens]
        return Page(page.number)

    def use(self, page: Page) -> Page:
        page.users += 1
        self._idle.pop(page, None)
        return page

    def release(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):
            page.users -= 1
            if page.users == 0 and page.siblings is None:
                self._free.append(page.number)
            elif page.users == 0:
                self._idle[page] = None

    def keep(self, page: Page, parent: Page, tokens: Tokens) -> Page:
        """Puts a page that will not be written again into the tree. Returns it, or a twin that was there first."""
        if twin := parent.children.get(tokens):
            self.release([page])
            return self.use(twin)
        page.tokens, page.siblings = tokens, parent.children
        parent.children[tokens] = page
        return page


def find_prefix(root: Page, tokens: Sequence[int]) -> Prefix:
    """The longest start of these tokens that is in a tree."""
    pages: list[Page] = []
    while True:
        parent, start = pages[-1] if pages else root, len(pages) * PAGE_TOKENS
        rest = tuple(tokens[start : start + PAGE_TOKENS])
        if len(rest) < PAGE_TOKENS or rest not in parent.children:
            break
        pages.append(parent.children[rest])
    best = max(parent.children.values(), key=lambda page: _common_length(page.tokens, rest), default=None)
    shared = _common_length(best.tokens, rest) if best else 0
    return Prefix(pages, best if shared else None, start + shared)


def _common_length(a: Tokens, b: Tokens) -> int:
    for index, (x, y) in enumerate(zip(a, b)):
        if x != y:
            return index
    return min(len(a), len(b))
