"""A run's `report.html`: curves, scores, and pictures beside their captions, on one self-contained page."""

from vlp.report.page import Example, write_report

__all__ = ["Example", "write_report"]
