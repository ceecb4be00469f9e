"""Cuts a family into stages of one layer each, and compares their chain with the whole model, in one process."""

import torch

from anyshard._progress import no_progress
from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.opening import skeleton_of
from anyshard.engine.runners import Piece, TransformersRunner
from anyshard.hf.pipeline.probing import NoSequence, whole_cut
from anyshard.hf.pipeline.stage_forward import StageForward
from anyshard.hf.pretrained import open_model, read_model
from anyshard.models.widths import Widths


def check_stages(folder, bits):
    """Returns False if the family is refused. It raises unless the logits are the whole model's, to the bit."""
    try:
        cut = whole_cut(skeleton_of(ModelFolder(folder), None))
    except NoSequence:
        return False
    recipes = {}

    def load(cut):
        with open_model(lambda: ModelFolder(folder), None, Widths(bits), [1], None, recipes=recipes) as opened:
            recipes.update(opened.recipes)
            return read_model(opened, None, [1], no_progress, cut).model

    whole = TransformersRunner(load(cut), None)  # a cut keeps it off the fast path
    stages = []
    for index in cut.layers:
        own = cut._replace(layers=range(index, index + 1))
        stages.append(TransformersRunner(model := load(own), StageForward(model, own)))
    # Two requests take turns. One is longer than a sliding window.
    pieces = [Piece(0, list(range(5, 28)), 0, [], 3, False), Piece(1, [7], 0, [], 1, False)]
    pieces += [Piece(token % 2, [token], 1, [], 1, False) for token in range(10, 16)]
    for piece in pieces:
        hidden = None
        for stage in stages:
            hidden = stage.run([piece], hidden)
        torch.testing.assert_close(stages[0].finish(hidden, piece.outputs), whole.run([piece], None), rtol=0, atol=0)
    return True
