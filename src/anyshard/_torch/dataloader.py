"""DataLoader."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from anyshard._torch.patching import once

_prefetching: ContextVar[Any] = ContextVar("prefetching", default=None)


@once
def watch_prefetching_loaders() -> None:
    """A sampler has no other way to learn that a DataLoader's workers make it run ahead of the training loop."""
    original = _MultiProcessingDataLoaderIter._next_index

    def next_index(iterator: Any) -> Any:
        token = _prefetching.set(iterator)
        try:
            return original(iterator)
        finally:
            _prefetching.reset(token)

    _MultiProcessingDataLoaderIter._next_index = next_index  # type: ignore[method-assign]


def progress_of_prefetching_loader(sampler: object) -> Callable[[], int] | None:
    """If a DataLoader with workers is drawing from the sampler, a function that counts the items it has yielded."""
    if (iterator := _prefetching.get()) is None:
        return None
    state = vars(iterator)  # and not the iterator, whose workers must end when its loop drops it

    def count() -> int:
        source = state["_index_sampler"]
        is_batched = getattr(source, "sampler", None) is sampler and hasattr(source, "batch_size")
        if not state["_in_order"] or not (source is sampler or is_batched):
            raise RuntimeError(
                "cannot tell which samples a DataLoader with workers has passed on: it needs in_order=True, and this "
                "sampler as its own sampler or batch_sampler"
            )
        return state["_num_yielded"] * (source.batch_size if is_batched else 1)

    return count
