"""Words that a sentence must or must not hold."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice, product, zip_longest

import torch
from torch import Tensor

from vlp.data.text.cleaning import word_pattern
from vlp.data.text.tokenizer import Tokenizer
from vlp.errors import UserError
from vlp.generation.config import Decoding

MAX_INCLUDED, MAX_EXCLUDED = 16, 1000
_LEAST_LOG_PROB = -20.0  # of a word that is asked for, even if the model would never write it

Candidate = tuple[float, int, int]  # its total log-probability, parent and next token


class Constraints:
    """Dynamic beam allocation (Post and Vilar 2018): beams are shared among sentences by how much each still lacks.

    Words are looked for in the decoded text, so no other way of splitting one into tokens gets round a constraint.
    """

    def __init__(self, tokenizer: Tokenizer, include: Sequence[str], exclude: Sequence[str], skip: int = 0) -> None:
        """The first `skip` tokens of a sentence are no part of its text."""
        if len(include) > MAX_INCLUDED or len(exclude) > MAX_EXCLUDED:
            raise UserError(f"at most {MAX_INCLUDED} words can be included, and {MAX_EXCLUDED:,} excluded")
        self._tokenizer, self._end, self._skip = tokenizer, tokenizer.specials.end, skip
        self._as_typed = {tokenizer.decode(tokenizer.encode_known(word)): word for word in include}
        self._wanted = [(word_pattern([word], plurals=False), tokenizer.encode(word)) for word in self._as_typed]
        banned = {*exclude, *(tokenizer.decode(tokenizer.encode(word)) for word in exclude)} - {""}
        self._banned, self._offers = word_pattern(banned, plurals=False), 3 + 2 * len(exclude)
        self._lacking = lru_cache(maxsize=4096)(self._find_lacking)

    def check(self, prompt: list[int], decoding: Decoding) -> None:
        """Refuse what no sentence could satisfy."""
        if decoding.sample:
            raise UserError("words can be included or excluded in beam search, not in sampling")
        for tokens in (prompt, *(prompt[: self._skip] + tokens for _, tokens in self._wanted)):
            if any(self._lacking(tuple(tokens[: end + 1])) is None for end in range(len(tokens))):
                raise UserError(
                    f"{self._tokenizer.decode(tokens[self._skip :])!r} cannot be written without an excluded word"
                )
        if (needed := sum(map(len, self._lacking(tuple(prompt)) or ()))) > decoding.max_length:
            raise UserError(f"the words to include take {needed} tokens; raise max_length from {decoding.max_length}")

    def widened(self, decoding: Decoding) -> Decoding:
        return replace(decoding, beam_size=min(256, decoding.beam_size * (1 + len(self._wanted))))

    def as_typed(self, text: str) -> str:
        """Give the included words back the capitals and accents that a vocabulary may lack."""
        for written, typed in self._as_typed.items():
            if written != typed:
                text = word_pattern([written], plurals=False).sub(typed.replace("\\", r"\\"), text)
        return text

    def choose(self, log_probs: Tensor, so_far: Tensor, tokens: Tensor, room: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each group's candidates: first those that end, then no more unfinished ones than there are beams."""
        images, groups, width, words = log_probs.shape
        sought = sorted({self._end, *chain.from_iterable(tokens for _, tokens in self._wanted)})
        best = log_probs.topk(min(self._offers, words))
        lists = [part.tolist() for part in (so_far, tokens, best.values, best.indices, log_probs[..., sought])]
        chosen = torch.tensor([-math.inf, 0, 0], dtype=torch.float64).repeat(images, groups, 2 * width, 1)
        for image, group in product(range(images), range(groups)):
            beams = list(zip(*(part[image][group] for part in lists), strict=True))
            offered = [
                (total + log_prob, parent, token)
                for parent, (total, past, values, likeliest, of_sought) in enumerate(beams)
                if total > -math.inf
                for token, log_prob in (
                    dict(zip(likeliest, values, strict=True))
                    | self._forced(past, dict(zip(sought, of_sought, strict=True)))
                ).items()
                if log_prob > -math.inf
            ]
            if kept := self._allocate(offered, [beam[1] for beam in beams], room, width):
                chosen[image, group, : len(kept)] = torch.tensor(kept, dtype=torch.float64)
        totals, parents, word = chosen.to(log_probs.device).unbind(-1)
        return totals.float(), parents.long(), word.long()

    def _forced(self, past: list[int], log_probs: dict[int, float]) -> dict[int, float]:
        following = (rest[0] for rest in self._lacking(tuple(past)) or ())
        return {self._end: log_probs[self._end]} | {one: max(log_probs[one], _LEAST_LOG_PROB) for one in following}

    def _allocate(self, offered: list[Candidate], pasts: list[list[int]], room: int, width: int) -> list[Candidate]:
        """`room` is how many tokens may follow these."""
        ended, banks = [], defaultdict(list)
        for candidate in sorted(offered, reverse=True):
            _, parent, token = candidate
            lacking = self._lacking((*pasts[parent], token) if token != self._end else tuple(pasts[parent]))
            if lacking is None or (needed := sum(map(len, lacking))) > (0 if token == self._end else room):
                continue
            if token != self._end and room:
                banks[needed].append(candidate)
            elif len(banks[0]) < max(1, width // (1 + len(self._wanted))):  # as in plain search, only a leader may end
                ended.append(candidate)
        in_turn = chain.from_iterable(zip_longest(*(banks[needed] for needed in sorted(banks))))
        return ended[:width] + list(islice(filter(None, in_turn), width))

    def _find_lacking(self, tokens: tuple[int, ...]) -> list[list[int]] | None:
        """The tokens that each missing word still needs, or None where the sentence holds an excluded word."""
        text = self._tokenizer.decode(tokens := tokens[self._skip :])
        if self._banned.search(text):
            return None
        missing = [word for pattern, word in self._wanted if not pattern.search(text)]
        begun = [
            (size, index)
            for index, word in enumerate(missing)
            for size in range(1, len(word))
            if list(tokens[-size:]) == word[:size]
        ]
        if begun:
            size, index = max(begun)
            missing[index] = missing[index][size:]
        return missing
