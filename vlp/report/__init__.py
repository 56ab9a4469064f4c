"""These modules write HTML pages that hold all that they show, and so can be mailed or opened offline.

`page.py` writes a run's `report.html`, with curves, scores, and pictures beside their captions. `charts.py` works out
the curves' coordinates. `comparison.py` and `explanation.py` make the pages of `vlp compare` and `vlp explain`. The
markup of every page, that of `vlp serve` included, is in `templates/`.
"""

from vlp.report.page import Example, write_report

__all__ = ["Example", "write_report"]
