"""The chat template of a model with a causal language model. It is SmolVLM's, which is Idefics3's.

    <|im_start|>User:<fake_token_around_image><global-img> VISUAL TOKENS <fake_token_around_image>
    PROMPT<end_of_utterance>\\nAssistant: REPLY<end_of_utterance>

The first line is part of the prefix. So is a prompt that all of an image's sequences share, as captions do.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache

import tokenizers

from vlp.data.text.sequences import VISUAL_SLOT
from vlp.data.text.tokenizer import MAX_CHARACTERS, SpecialTokens, Tokenizer

AROUND_IMAGE, WHOLE_IMAGE, IMAGE = "<fake_token_around_image>", "<global-img>", "<image>"

MAX_TILES_A_SIDE = 6  # The template has a token for each tile of a grid of this size.
_SIDE = range(1, MAX_TILES_A_SIDE + 1)
TEMPLATE_TOKENS = (
    AROUND_IMAGE,
    WHOLE_IMAGE,
    IMAGE,
    *(f"<row_{row}_col_{column}>" for row in _SIDE for column in _SIDE),
)

CAPTION_PROMPT = "Provide a short caption."
ANSWER_HINT = "\nGive a very brief answer."

_LEADING_SPACE = {"type": "Prepend", "prepend": " "}
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905


@dataclass(frozen=True)
class ChatSpec:
    """What a stored model keeps of its template. The network needs no tokenizer, so it also has the usual tokens."""

    opening: str
    end_of_turn: str
    caption_prompt: str = CAPTION_PROMPT
    answer_hint: str = ANSWER_HINT  # This follows every question.
    timestamps: bool = False  # A clip's frames are introduced by their times, as SmolVLM2's are.
    before_image: Sequence[int] = ()
    after_image: Sequence[int] = ()
    caption_instruction: Sequence[int] = ()

    def __post_init__(self) -> None:
        for name in ("before_image", "after_image", "caption_instruction"):  # JSON gives lists, which cannot be hashed.
            object.__setattr__(self, name, tuple(getattr(self, name)))


class ChatTemplate:
    """Gives the tokens around visual tokens and prompts. A user's text never becomes a special token."""

    def __init__(self, spec: ChatSpec, serialized_tokenizer: str) -> None:
        self.spec = spec
        self._special = tokenizers.Tokenizer.from_str(published_tokenizer(serialized_tokenizer))
        self._plain = tokenizers.Tokenizer.from_str(published_tokenizer(serialized_tokenizer))
        self._plain.encode_special_tokens = True

    def __repr__(self) -> str:
        return f"ChatTemplate({self.spec.opening!r}, timestamps={self.spec.timestamps})"

    def image(self, slots: int, rows: int = 0, columns: int = 0) -> list[int]:
        """Return the template of a picture, with `slots` for the whole of it after those of each tile of its grid."""
        tiles = "".join(
            "".join(f"{AROUND_IMAGE}<row_{row + 1}_col_{column + 1}>{IMAGE}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        return self._with_slots(
            f"User:{tiles and tiles + chr(10)}{AROUND_IMAGE}{WHOLE_IMAGE}{IMAGE}{AROUND_IMAGE}", slots
        )

    def clip(self, slots: int, seconds: Sequence[float], duration: float) -> list[int]:
        """Return the template of a clip, with `slots` for the frame at each of these `seconds`."""
        frame = f"{AROUND_IMAGE}{WHOLE_IMAGE}{IMAGE}{AROUND_IMAGE}"
        if not self.spec.timestamps:
            return self._with_slots("User:" + frame * len(seconds), slots)
        count = _NUMBERS[len(seconds)] if len(seconds) < len(_NUMBERS) else len(seconds)
        length = timedelta(seconds=int(duration))
        text = f"User: You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
        text += "".join(f"\nFrame from {int(second // 60):02d}:{int(second % 60):02d}:{frame}" for second in seconds)
        return self._with_slots(text + "\n\nA", slots)[:-1]  # The line breaks are split as they are before a prompt.

    def turn(self, prompt: str) -> list[int]:
        """Return a prompt's tokens, and those that lead up to the reply."""
        return self.plain(prompt) + self._encode(f"{self.spec.end_of_turn}\nAssistant:")

    def instruction(self, prompt: str) -> list[int]:
        """Return what a shared prompt adds to the prefix. The last token of its turn starts each sequence instead."""
        return self.turn(prompt)[:-1]

    def plain(self, text: str) -> list[int]:
        text = text[:MAX_CHARACTERS].encode(errors="replace").decode()
        return self._plain.encode(text, add_special_tokens=False).ids

    def _encode(self, text: str) -> list[int]:
        return self._special.encode(text, add_special_tokens=False).ids

    def _with_slots(self, text: str, slots: int) -> list[int]:
        image = self._special.token_to_id(IMAGE)
        tokens = self._encode(self.spec.opening + text)
        return [filled for token in tokens for filled in ([VISUAL_SLOT] * slots if token == image else [token])]


@lru_cache(maxsize=4)
def chat_template(spec: ChatSpec, tokenizer: Tokenizer) -> ChatTemplate:
    """Return a model's template. It is kept, since making one parses the whole vocabulary."""
    return ChatTemplate(spec, tokenizer.serialized)


def chat_tokenizer(serialized: str, spec: ChatSpec) -> tuple[Tokenizer, ChatSpec]:
    """Return a published tokenizer as one for replies, which begin with a space, and the spec with its tokens."""
    backend = tokenizers.Tokenizer.from_str(serialized)
    backend.no_padding()
    backend.no_truncation()
    backend.add_special_tokens([*TEMPLATE_TOKENS, spec.end_of_turn])
    record = json.loads(backend.to_str())
    record["normalizer"] = {"type": "Sequence", "normalizers": [_LEADING_SPACE, *filter(None, [record["normalizer"]])]}
    template = ChatTemplate(spec, json.dumps(record))
    image = template.image(slots=1)
    slot = image.index(VISUAL_SLOT)
    instruction = template.instruction(spec.caption_prompt)
    filled = replace(spec, before_image=image[:slot], after_image=image[slot + 1 :], caption_instruction=instruction)
    specials = SpecialTokens(start=template.turn("")[-1], end=backend.get_vocab()[spec.end_of_turn])
    return Tokenizer(json.dumps(record), specials), filled


def published_tokenizer(serialized: str) -> str:
    """Return a chat model's tokenizer as it was published, without the space that begins a reply."""
    record = json.loads(serialized)
    _, *published = record["normalizer"]["normalizers"]
    return json.dumps(record | {"normalizer": published[0] if published else None})
