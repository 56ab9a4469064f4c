"""The data settings that all finetuning recipes share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from vlp.data.entries import Entry
from vlp.data.samples import Split
from vlp.data.splits import Splits, arrange, identity
from vlp.recipes.recipe import DataConfig
from vlp.settings import at_least, free, within


@dataclass
class FinetuneData(DataConfig, ABC):
    """The data.

    Args:
        annotations: The file, or folder, that says what is in each image. Its own splits are used if it has any.
        val_annotations: Separate validation data.
        test_annotations: Separate test data.
        hold_out: With no validation data, this share of the training images is used for it.
        cache: Where a frozen tower's features are kept. By default in ~/.cache/vlp.
        cache_gb: The most that may be there. Features that do not fit are computed at every step.
    """

    annotations: Path | None = free(None)
    val_annotations: Path | None = free(None)
    test_annotations: Path | None = free(None)
    hold_out: float = 0.1
    cache: Path | None = free(None)
    cache_gb: float = free(30.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        within(0, 0.9, "--data.", self, "hold_out")
        at_least(0, "--data.", self, "cache_gb")

    @property
    def named(self) -> object | None:
        """The data that the user named, or None for the built-in shapes."""
        return self.annotations

    @property
    def annotation_files(self) -> dict[Split, Path]:
        files: dict[Split, Path | None] = {
            "train": self.annotations,
            "val": self.val_annotations,
            "test": self.test_annotations,
        }
        return {split: file for split, file in files.items() if file}

    def read(self, training: bool) -> Splits:
        entries = self.entries(training)
        return arrange(entries, self.hold_out if training else None, self.extras) if entries else self.shapes()

    def identity(self, splits: Splits) -> dict[str, str]:
        """Return, by flag, what tells this data from any other wherever its files lie."""
        return {"--data.annotations": identity(splits) if self.named else "the built-in shapes"}

    def extras(self, train: list[Entry]) -> list[Entry]:
        """What is trained on beside the annotations."""
        return []

    @abstractmethod
    def entries(self, training: bool) -> dict[Split, list[Entry]]:
        """What the flags name, by the split that each flag is for."""

    @abstractmethod
    def shapes(self) -> Splits: ...
