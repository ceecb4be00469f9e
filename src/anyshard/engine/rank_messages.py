"""What the ranks that run a model say to each other. It travels as MessagePack, so no rank runs another's code."""

import msgspec
import numpy as np

from anyshard.backends.protocol import SequenceInput


class Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Hidden(Message):
    """Hidden states, between two stages."""

    dtype: str
    shape: tuple[int, ...]
    data: bytearray

    @staticmethod
    def of(array: np.ndarray) -> "Hidden":
        return Hidden(array.dtype.name, array.shape, bytearray(np.ascontiguousarray(array).data))

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class Step(Message):
    """One pass of new tokens through a stage. Stages after the first take the `hidden` states of the one before."""

    sequences: list[SequenceInput]
    hidden: Hidden | None = None
    is_draft: bool = False


class Finish(Message):
    """The first stage turns the last one's hidden states into logits."""

    hidden: Hidden
    outputs: int


class CacheUpdates(Message):
    """Pages to copy, and requests to forget. An empty one starts the ranks' timeouts anew."""

    copies: list[tuple[int, int]] = []
    dropped: list[int] = []


class Failed(Message):
    """It goes round the stages in place of a step that has raised."""

    error: str


class Relayed(Message):
    """What goes from stage to stage. With no step, it shows that all are there."""

    updates: CacheUpdates
    step: Step | Failed | None


Order = Step | Finish | CacheUpdates  # from a stage's first rank to its others

encode = msgspec.msgpack.encode
decode_order = msgspec.msgpack.Decoder(Order).decode
decode_relayed = msgspec.msgpack.Decoder(Relayed).decode
