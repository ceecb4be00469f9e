"""DataLoader."""

import traceback
from collections.abc import Callable

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter


def progress_of_prefetching_loader(sampler: object) -> Callable[[], int] | None:
    """If a DataLoader with workers is drawing from the sampler now, a function that counts the items it has passed on.

    A sampler has no other way to learn that it runs ahead of the training loop.
    """
    callers = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "_next_index")
    iterator = next((frame.f_locals.get("self") for frame in callers), None)
    if not isinstance(iterator, _MultiProcessingDataLoaderIter):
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
