"""Saliency's batched probes against a loop over them, on a model of `small`'s size and a sentence of 12 words."""

from operator import itemgetter

import torch
from measure import DEVICE, compare, options, race

from vlp.data.batch import map_tensors
from vlp.data.media.tensors import VisualFeatures, whole_boxes
from vlp.kernels import use_fast_kernels
from vlp.models.config import Architecture
from vlp.models.spec import LanguageModelSpec, ModelSpec
from vlp.models.unified import UnifiedModel
from vlp.pretrained.loading import DTYPES
from vlp.tasks.saliency.probes import word_losses

SENTENCE = [[1000 + word] for word in range(12)]
MINILM = LanguageModelSpec(vocabulary_size=30522, max_positions=512, width=384, depth=6, heads=12, mlp_width=1536)

if __name__ == "__main__":
    chosen = options(__doc__, ["49", "588"])  # An image has 49 probes, and a clip 588.
    network = UnifiedModel(ModelSpec(Architecture(), MINILM, None, 768), None)
    network.lm_head.limit_to(range(5000))
    use_fast_kernels(network)
    network.to(DEVICE, DTYPES[chosen.precision]).eval()
    for count in map(int, chosen.cases):
        probes = VisualFeatures(torch.randn(count, 1, 768, device=DEVICE), whole_boxes(count, 1).to(DEVICE))
        singles = [map_tensors(itemgetter(slice(row, row + 1)), probes) for row in range(count)]
        jobs = {
            "batched": lambda probes=probes: word_losses(network, 101, probes, [SENTENCE]),
            "loop": lambda singles=singles: [word_losses(network, 101, probe, [SENTENCE]) for probe in singles],
        }
        times = race(jobs, chosen.rounds)
        compare(f"saliency's {count} probes, against a loop over them", count, times["batched"], times["loop"])
