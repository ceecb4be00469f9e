"""How long jobs report their progress."""

from collections.abc import Callable, Mapping

# Takes the name of a stage, the work that is done of it, and all its work.
Progress = Callable[[str, int, int], None]


def no_progress(stage: str, done: int, whole: int) -> None:
    pass


class Checklist:
    """Reports a stage whose items have known costs. Each counts once."""

    def __init__(self, progress: Progress, stage: str, costs: Mapping[str, int]) -> None:
        self._progress, self._stage, self._left = progress, stage, dict(costs)
        self._done, self._whole = 0, sum(costs.values())

    def tick(self, item: str) -> None:
        if cost := self._left.pop(item, 0):
            self._done += cost
            self._progress(self._stage, self._done, self._whole)
