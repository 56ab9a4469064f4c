"""Captions that are spread over a folder: M-VAD's lists, and a `.txt` file beside each image or clip."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vlp.data.annotations.fields import SPLITS, as_file
from vlp.data.annotations.source import files_named, read_lines, read_text, report_skipped
from vlp.data.files import MEDIA_SUFFIXES, fold, stem_of, suffix_of, suffixes_under, walk
from vlp.data.records import Captioned, CaptionRecord
from vlp.errors import UserError

log = logging.getLogger(__name__)

MVAD_FILE = r"(train|valid|test)(list|corpus)\.txt"


def read_folder(folder: Path, rules: int) -> list[Captioned]:
    has_corpus = any(name[2].lower() == "corpus" for _, name in files_named(MVAD_FILE, folder))
    return read_mvad(folder) if has_corpus else _read_sidecars(folder, rules)


def read_mvad(folder: Path) -> list[Captioned]:
    """Return the samples of every split whose `List` of clips and `Corpus` of sentences are in `folder`."""
    pairs: dict[str, dict[str, Path]] = defaultdict(dict)
    for path, name in files_named(MVAD_FILE, folder):
        pairs[name[1].lower()][name[2].lower()] = path
    return [sample for split in ("train", "valid", "test") if split in pairs for sample in _mvad(split, pairs[split])]


def _mvad(split: str, pair: dict[str, Path]) -> Iterator[Captioned]:
    if len(pair) < 2:
        (alone,) = pair.values()
        raise UserError(f"{alone}: put {split.title()}List.txt and {split.title()}Corpus.txt in the same folder")
    clips, sentences = (read_text(pair[kind]).rstrip().split("\n") for kind in ("list", "corpus"))
    if len(clips) != len(sentences):
        raise UserError(
            f"{pair['list']} has {len(clips):,} lines and {pair['corpus']} has {len(sentences):,}; "
            "they must match line for line"
        )
    for line, (clip, sentence) in enumerate(zip(map(as_file, clips), map(str.strip, sentences), strict=True), 1):
        if clip:
            yield Captioned(
                stem_of(Path(clip).name), clip, (CaptionRecord(sentence),) if sentence else (), SPLITS[split]
            )
        elif sentence:
            raise UserError(f"{pair['list']}, line {line}: no clip for that line of {pair['corpus']}; name one")


def _read_sidecars(folder: Path, rules: int) -> list[Captioned]:
    suffixes = suffixes_under(rules, MEDIA_SUFFIXES) | {".txt"}
    files = [path.relative_to(folder).as_posix() for path in walk([folder], suffixes)]
    texts = {file for file in files if suffix_of(file) == ".txt"}
    sidecar_of = _pair_up([file for file in files if file not in texts], texts)
    if not any(sidecar_of.values()):
        raise UserError(f"{folder}: no image or clip here has a .txt file beside it; name the annotation file instead")
    report_skipped(folder, ".txt files with no image or clip", sorted(texts.difference(sidecar_of.values())))
    samples = [Captioned(file, file, _captions_in(folder / text) if text else ()) for file, text in sidecar_of.items()]
    splits = [SPLITS.get(sample.file.partition("/")[0].lower()) for sample in samples]
    if all(splits):  # The folder is divided into train/, val/ and test/.
        return [replace(sample, split=split) for sample, split in zip(samples, splits, strict=True)]
    return samples


def _pair_up(media: list[str], texts: set[str]) -> dict[str, str | None]:
    """Return each file's text file. That of `a.jpg` is `a.jpg.txt` or `a.txt`, as spelled or else in any case."""
    by_name = {fold(text): text for text in sorted(texts)} | {text: text for text in texts}

    def sidecar(file: str) -> str | None:
        names = (f"{file}.txt", f"{stem_of(file)}.txt")
        return next((by_name[name] for name in (*names, *map(fold, names)) if name in by_name), None)

    return {file: sidecar(file) for file in media}


def _captions_in(sidecar: Path) -> tuple[CaptionRecord, ...]:
    try:
        return tuple(map(CaptionRecord, read_lines(sidecar)))
    except UserError as error:  # One bad file does not stop the rest.
        log.warning("%s", error)
        return ()
