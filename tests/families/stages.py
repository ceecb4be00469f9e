"""Cuts a family into stages of one layer each, and compares their chain with the whole model, in one process."""

import torch

from anyshard._progress import no_progress
from anyshard.backends.protocol import SequenceInput
from anyshard.backends.transformers import TransformersRunner
from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.opening import skeleton_of
from anyshard.convert.opened_model import open_model
from anyshard.hf.pipeline.probing import NoSequence, whole_cut
from anyshard.hf.pretrained import read_model
from anyshard.spec.widths import Widths


def check_stages(folder, bits):
    """Returns False if the family is refused. It raises unless the logits are the whole model's, to the bit."""
    try:
        cut = whole_cut(skeleton_of(ModelFolder(folder), None))
    except NoSequence:
        return False
    recipes = {}

    def load(cut):
        skeleton = skeleton_of(files := ModelFolder(folder), None)
        with open_model(files, skeleton, Widths(bits), recipes=recipes) as opened:
            recipes.update(opened.recipes)
            return read_model(opened, None, [1], no_progress, cut)

    whole = TransformersRunner(load(cut), None)  # a cut keeps it off the fast path
    stages = []
    for index in cut.layers:
        own = cut._replace(layers=range(index, index + 1))
        stages.append(TransformersRunner(load(own), own))
    # Two requests take turns. One is longer than a sliding window.
    sequences = [SequenceInput(0, list(range(5, 28)), 0, [], 3, False), SequenceInput(1, [7], 0, [], 1, False)]
    sequences += [SequenceInput(token % 2, [token], 1, [], 1, False) for token in range(10, 16)]
    for sequence in sequences:
        hidden = None
        for stage in stages:
            hidden = stage.run([sequence], hidden)
        torch.testing.assert_close(
            stages[0].finish(hidden, sequence.outputs), whole.run([sequence], None), rtol=0, atol=0
        )
    return True
