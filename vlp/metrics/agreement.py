"""How well a metric ranks captions as people do."""

from collections.abc import Sequence

import numpy as np

from vlp.extras import require


def correlations(scores: Sequence[float], ratings: Sequence[Sequence[float]]) -> dict[str, float]:
    """Return Spearman's and Kendall's correlations between a metric's scores and people's ratings.

    Each of a caption's ratings is a row of its own. Kendall's is tau-c, as is usual where there are few grades.
    """
    require("scipy", "agreement", extra="metrics")
    from scipy import stats

    by_metric = np.repeat(scores, list(map(len, ratings)))
    by_people = np.concatenate(ratings)
    return {
        "spearman": float(stats.spearmanr(by_metric, by_people).statistic),
        "kendall": float(stats.kendalltau(by_metric, by_people, variant="c").statistic),
    }
