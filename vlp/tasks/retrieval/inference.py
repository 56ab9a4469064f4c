"""Embeddings of images and texts, and an index of a folder's."""

import hashlib
import heapq
import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from vlp.data.batch import pack, to_device
from vlp.data.files import MEDIA_SUFFIXES, walk
from vlp.data.media.tensors import Inputs
from vlp.data.text.sequences import TokenSequence, truncated, whole_sequence
from vlp.errors import BadSample, UserError
from vlp.models.unified import require_unified
from vlp.system import cache_folder
from vlp.tasks.batching import in_batches
from vlp.tasks.bundle import ModelBundle
from vlp.tasks.retrieval.head import RetrievalHead, image_embeddings, text_embeddings

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_TEXTS_AT_ONCE = 256


class Match(NamedTuple):
    file: Path
    score: float  # the cosine between it and the query


class Found(NamedTuple):
    matches: list[Match]  # the best first
    unreadable: list[BadSample]


@torch.no_grad()
def embed_images(model: ModelBundle, inputs: Inputs) -> np.ndarray:
    return image_embeddings(require_unified(model.network), model.see(inputs)).cpu().numpy()


@torch.no_grad()
def embed_texts(model: ModelBundle, texts: Sequence[str]) -> np.ndarray:
    embedded = []
    for first in range(0, len(texts), _TEXTS_AT_ONCE):
        rows = [[_text_sequence(model, text)] for text in texts[first : first + _TEXTS_AT_ONCE]]
        text = to_device(pack(rows), model.device)
        embedded.append(text_embeddings(require_unified(model.network), text)[: len(rows)])
    return torch.cat(embedded).cpu().numpy()


def search_folder(model: ModelBundle, query: str, folder: Path, count: int, batch_size: int | None = None) -> Found:
    if not query.strip():
        raise UserError("the query is empty; say what to look for")
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder")
    (wanted,) = embed_texts(model, [query])
    if cut := _text_sequence(model, query).truncated_tokens:
        log.warning(
            "the query's last %d tokens were cut off, since this model reads %d",
            cut,
            RetrievalHead.of(model.network).max_tokens,
        )
    files = walk([folder], model.readable_suffixes(MEDIA_SUFFIXES))
    path = cache_folder() / "search" / f"{_digest(model, folder)}.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(_Index(path, folder)) as index:
            unreadable = index.add(model, index.new_among(files), batch_size or model.batch_size)
            matches = (Match(file, float(embedding @ wanted)) for file, embedding in index)
            return Found(heapq.nlargest(count, matches, key=lambda match: match.score), unreadable)
    except sqlite3.Error as error:
        raise UserError(f"cannot use the index {path} ({error}); delete it, and it is made again") from None


class _Index:
    """A file is known by its name, size and times. Each batch is stored at once, so an interruption loses little."""

    def __init__(self, path: Path, folder: Path) -> None:
        self._folder, self._database = folder, sqlite3.connect(path, timeout=60)
        self._database.execute("CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, version, embedding BLOB)")
        self.close = self._database.close

    def new_among(self, files: Iterable[Path]) -> list[tuple[Path, str]]:
        """Also forgets the files that have changed or gone."""
        stale, new = dict(self._database.execute("SELECT name, version FROM files")), []
        for file in files:
            if stale.get(name := self._name(file)) == (version := _version(file)):
                del stale[name]
            else:
                new.append((file, version))
        with self._database:
            self._database.executemany("DELETE FROM files WHERE name = ?", ((name,) for name in stale))
        return new

    def add(self, model: ModelBundle, new: list[tuple[Path, str]], batch_size: int) -> list[BadSample]:
        if new:
            log.info("Embedding %s new files", f"{len(new):,}")
        jobs, unreadable = ((file, (self._name(file), version)) for file, version in new), []
        results = in_batches(
            jobs, model.image_processor, lambda inputs, _: list(embed_images(model, inputs)), batch_size
        )
        for done, (known_as, result) in enumerate(tqdm(results, total=len(new), disable=None, delay=3, leave=False), 1):
            if isinstance(result, BadSample):
                unreadable.append(result)
            else:
                self._database.execute("REPLACE INTO files VALUES (?, ?, ?)", (*known_as, result.tobytes()))
            if done % batch_size == 0 or done == len(new):
                self._database.commit()
        return unreadable

    def __iter__(self) -> Iterator[tuple[Path, np.ndarray]]:
        for name, embedding in self._database.execute("SELECT name, embedding FROM files"):
            yield self._folder / os.fsdecode(name), np.frombuffer(embedding, np.float32)

    def _name(self, file: Path) -> bytes:
        return os.fsencode(file.relative_to(self._folder))


def _version(file: Path) -> str:
    try:
        status = file.stat()
    except OSError:  # it is named when it is read
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(model: ModelBundle, folder: Path) -> str:
    """Name a folder's index. The retrieval head changes at every step of training, so it stands for all the weights."""
    digest = hashlib.sha256(ascii((FORMAT_VERSION, folder.resolve(), model.network.spec)).encode())
    for weight in RetrievalHead.of(model.network).parameters():
        digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _text_sequence(model: ModelBundle, text: str) -> TokenSequence:
    sequence = whole_sequence([model.tokenizer.specials.start, *model.tokenizer.caption(text)])
    return truncated(sequence, RetrievalHead.of(model.network).max_tokens)
