"""From settings to an executor: find the model, convert it if that has not been done, and start its ranks."""

import warnings

from anyshard._progress import Progress, no_progress
from anyshard.backends.finding import FoundModel
from anyshard.backends.protocol import Backend
from anyshard.chat.prompts import PromptEncoder
from anyshard.engine import ranks
from anyshard.engine.executor import Executor
from anyshard.engine.local_ranks import start_native_ranks
from anyshard.engine.settings import Settings
from anyshard.store.model_files import Source
from anyshard.system.resources import usable_threads
from anyshard.transport.groups import LocalGroup, RankGroup, SingleProcess


class Loader:
    """Under torchrun every rank makes one, with the job as its `world`. Otherwise it starts the ranks itself."""

    def __init__(self, settings: Settings, sources: list[Source], world: RankGroup | None = None) -> None:
        self.settings, self._world = settings, world or SingleProcess()
        with self._world.shared_errors():
            self._models = [FoundModel(sources[0], settings.widths, settings.dtype)]
            self._models += [FoundModel.draft(each, settings.widths.bits) for each in sources[1:]]

    def encoder(self) -> PromptEncoder:
        """It raises if any draft model has other tokens."""
        encoder, *others = (each.encoder for each in self._models)
        for own, draft in ((encoder.tokenizer, each.tokenizer) for each in others):
            if own and draft and own.backend.get_vocab().items() - draft.backend.get_vocab().items():
                raise ValueError(
                    f"the draft model {self.settings.draft_model} has another tokenizer than {self.settings.model}"
                )
        return encoder

    def backends(self, progress: Progress = no_progress) -> list[Backend]:
        """The model's, and any draft model's."""
        option = "a draft model" if self._models[1:] else "an 8-bit cache" if self.settings.cache_bits != 16 else None
        return [each.backend(self._world, progress, needs_native=option) for each in self._models]

    def start(self, backends: list[Backend], progress: Progress = no_progress) -> Executor:
        settings, size = self.settings, len(self.settings.shares)
        if size == self._world.size:
            return ranks.lead(settings, backends, self._world, usable_threads(), progress)
        if backends[0].name == "native" and LocalGroup.is_possible(size):
            return start_native_ranks(settings, backends, progress)
        from anyshard.engine.remote import RemoteExecutor

        return RemoteExecutor(settings, backends, progress)

    def follow(self) -> None:
        """For the job's ranks other than the first. It returns when that closes the model."""
        with warnings.catch_warnings(action="ignore"):
            backends = self.backends()
        ranks.follow(self.settings, backends, self._world, usable_threads())
