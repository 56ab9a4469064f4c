"""Translation edit rate (Snover et al. 2006), by sacrebleu, on the same tokens as the other metrics."""

from collections.abc import Mapping, Sequence

from vlp.extras import require
from vlp.metrics.captions import Id, tokenized


def ter(predictions: Mapping[Id, str], references: Mapping[Id, Sequence[str]]) -> tuple[float, dict[Id, float]]:
    """Return TER × 100, overall and for each image. Lower is better."""
    require("sacrebleu", "TER", extra="metrics")
    from sacrebleu.metrics import TER

    candidates, truths = tokenized(predictions, references)
    metric = TER()
    results = list(map(metric.sentence_score, candidates, truths))
    edits = sum(result.num_edits for result in results)
    reference_length = sum(result.ref_length for result in results)
    per_image = {id_: result.score for id_, result in zip(predictions, results, strict=True)}
    return 100 * edits / max(1e-9, reference_length), per_image
