"""A run's `report.html`: curves, scores, and pictures beside their captions, on one self-contained page."""

from vlp.report.examples import Example
from vlp.report.page import write_report

__all__ = ["Example", "write_report"]
