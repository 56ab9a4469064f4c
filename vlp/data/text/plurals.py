"""English plurals, by a few rules that cover the nouns of captions."""

REGULAR_ENDINGS = ("es", "s")

_AFTER_A_SIBILANT = ("x", "ch", "sh")
# A plural is formed by a noun's ending, so that "fireman" follows "man".
_PLURAL_OF_ENDING = {
    "man": "men",
    "fe": "ves",
    "lf": "lves",
    "ef": "eves",
    "mouse": "mice",
    "goose": "geese",
    "y": "ies",
}
# A singular is found only for a whole word, since "ramen" and "gloves" merely look like such plurals.
_SINGULAR_OF_WORD = {
    "men": "man",
    "women": "woman",
    "children": "child",
    "people": "person",
    "feet": "foot",
    "teeth": "tooth",
}


def with_plurals(noun: str) -> list[str]:
    """Return a noun and every plural that it may have. Some are no words, which does no harm in a search."""
    regular = noun + ("es" if noun.endswith(("s", *_AFTER_A_SIBILANT)) else "s")
    irregular = [
        noun.removesuffix(ending) + plural for ending, plural in _PLURAL_OF_ENDING.items() if noun.endswith(ending)
    ]
    return [noun, regular, *irregular]


def singular(word: str) -> str:
    """Return the singular of a lower-case word, or the word itself if it looks like no plural."""
    if word in _SINGULAR_OF_WORD:
        return _SINGULAR_OF_WORD[word]
    if word.endswith(("ss", "us")):
        return word
    if word.endswith("ies"):
        return word.removesuffix("ies") + "y"
    if word.endswith("es") and word.removesuffix("es").endswith(("ss", *_AFTER_A_SIBILANT)):
        return word.removesuffix("es")
    return word.removesuffix("s")
