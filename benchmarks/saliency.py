"""Saliency's batched probes against a loop over them, on a model of `small`'s size and a sentence of 12 words."""

from operator import itemgetter

import torch
from measure import DEVICE, compare, options, race

from vlp.data.batch import map_tensors
from vlp.data.media.tensors import VisualFeatures, whole_boxes
from vlp.models.config import ModelConfig, ModelSpec, StackShape
from vlp.models.unified import UnifiedModel
from vlp.pretrained.store import DTYPES
from vlp.tasks.saliency.probes import word_losses

SENTENCE = [[1000 + word] for word in range(12)]

if __name__ == "__main__":
    chosen = options(__doc__, ["49", "588"])  # the probes of an image, and of a clip
    network = UnifiedModel(ModelSpec(ModelConfig(), StackShape(30522, 512, 384, 6, 12, 1536), None, 768), None)
    network.limit_words(range(5000))
    network.to(DEVICE, DTYPES[chosen.precision]).eval()
    for count in map(int, chosen.cases):
        probes = VisualFeatures(torch.randn(count, 1, 768, device=DEVICE), whole_boxes(count, 1).to(DEVICE))
        singles = [map_tensors(itemgetter(slice(one, one + 1)), probes) for one in range(count)]
        jobs = {
            "batched": lambda probes=probes: word_losses(network, 101, probes, [SENTENCE]),
            "loop": lambda singles=singles: [word_losses(network, 101, one, [SENTENCE]) for one in singles],
        }
        times = race(jobs, chosen.rounds)
        compare(f"saliency's {count} probes, against a loop over them", count, times["batched"], times["loop"])
