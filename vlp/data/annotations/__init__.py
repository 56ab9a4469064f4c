"""Readers for the files in which data sets publish their captions and questions. They open no image."""

from vlp.data.annotations.captions import read_captions
from vlp.data.annotations.columns import Columns
from vlp.data.annotations.questions import read_questions

__all__ = ["Columns", "read_captions", "read_questions"]
