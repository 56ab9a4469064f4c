"""What counts as a token for Stanford's PTB tokenizer (3.4.1), oddities included: published scores depend on them."""

import html
import re
import unicodedata
from collections.abc import Callable


class Rule:
    """One kind of token, the text that must follow it, and how it is written out."""

    def __init__(self, token: str, before: str = "", spell: Callable[[str], str] = str) -> None:
        self.match = re.compile(f"({token})(?:{before})").match
        self.spell = spell


def _any_case(words: str) -> str:
    """Return a pattern for any of the space-separated `words` in any letter case, the longest first."""
    return f"(?i:{'|'.join(map(re.escape, sorted(words.split(), key=len, reverse=True)))})"


def _capitalised(words: str) -> str:
    return f"(?=[A-Z]){_any_case(words)}"


_BRACKETS = str.maketrans({"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"})
_QUOTES = str.maketrans(
    dict.fromkeys("‘‛‹\x91", "`")
    | dict.fromkeys("’›\x92", "'")
    | dict.fromkeys("“«\x93", "``")
    | dict.fromkeys("”»\x94", "''")
)


def _name_brackets(token: str) -> str:
    return token.translate(_BRACKETS)


def _name_parentheses(token: str) -> str:
    return token.replace("(", "-lrb-").replace(")", "-rrb-")


def _plain_quotes(token: str) -> str:
    return token.replace("&apos;", "'").translate(_QUOTES)


def _plain_ampersands(token: str) -> str:
    return token.lower().replace("&amp;", "&")


def _plain_fraction(token: str) -> str:
    return unicodedata.normalize("NFKC", token).replace("⁄", "/")


# Python's \w matches these too, but they are no letters here.
_NOT_LETTERS = r"\W_²³¹¼½¾\u2070-\u209f\u2150-\u2182\u2460-\u2bff\U00010000-\U0010ffff"
LETTER = rf"[^\d{_NOT_LETTERS}]"
ALPHANUMERIC = f"[^{_NOT_LETTERS}]"
_MARK = r"[\xad\u02c2-\u036f\u0591-\u05bd\u064b-\u065e\u0900-\u094e\u0e31-\u0e3a\u0e47-\u0e4e]"
_ACCENT = f"{_MARK}|&[aeiouAEIOU](?:acute|grave|uml);"
_RUN = f"(?:{LETTER}|{_ACCENT})(?:{ALPHANUMERIC}|{_ACCENT})*"
WORD = f"{_RUN}(?:[.!?]{_RUN})*"  # A missing space after a full stop joins two words.

APOSTROPHE = "(?:['’\x92]|&apos;)"
ANY_APOSTROPHE = "(?:['’\x92`‘‛\x91]|&apos;)"
CLITIC = f"{APOSTROPHE}(?i:[smd]|re|ve|ll)"
NOT = f"[nN]{ANY_APOSTROPHE}[tT]"
FUSED = frozenset({"cannot", "gimme", "gonna", "gotta", "lemme", "wanna"})  # Each is cut after three letters.

_PART = f"(?:[dDlLoO]{ANY_APOSTROPHE}{ALPHANUMERIC})?{ALPHANUMERIC}+"
COMPOUND = f"{_PART}(?:[-_‐‑]{_PART})*"
INITIALS = r"[A-Za-z](?:\.[A-Za-z])+"
DOTTED_COMPOUND = rf"[A-Za-z0-9][A-Za-z0-9.,\xad]*(?:-(?:{INITIALS}\.|[A-Za-z0-9\xad]+))+"
COMPANY = r"[A-Z]+(?:(?:(?i:&amp;)|[+&])[A-Z]+)+"
_SLASHED_PART = "[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
_ATTRIBUTE = r"""[A-Za-z][\w:.-]*(?: *= *(?:'[^']*'|"[^"]*"))?"""
TAG = rf"(?a:<(?:[!?][A-Za-z-][^>\n]*|[A-Za-z][\w:.-]*(?: +{_ATTRIBUTE})* */?|/[A-Za-z][\w:.-]*) *>)"
_PATH = r"""[^\s"<>|()]+[^\s"<>|.!?(){},-]"""

# Abbreviations keep their full stop. Those that follow a name also end a word ("etc.A"); titles do not.
AFTER_A_NAME = "|".join(
    [
        _any_case(
            "jan feb mar apr jun jul aug sep sept oct nov dec mon tue tues wed thu thurs fri "
            "ala ariz calif colo conn ct dak fla ga ind kan kans ky md mich minn mo mont neb nev okla penn tenn "
            "va vt wis wisc wyo assn bancorp bhd bros co corp cos inc intl ltd plc sys univ "
            "bldg blvd rd rt sq ed.d ph.d esq jr sr al est etc ext seq tel"
        ),
        _capitalised("ark az del ill la mass miss ore pa tex wash"),
        "[Pp]p?t[ey]s?",
    ]
)
TITLE = "[Mm][ft]g|" + _any_case(
    "mr mrs ms messrs mlle mme dr drs prof profs rev msgr hon pres gov govs sen sens rep reps atty attys supt supts "
    "adm brig capt cmdr col comdr cpl det ens gen insp lieut lt maj pfc pvt sfc sgt spc treas asst assoc "
    "ave ft mt st ste alex jos wm adj adv cf cie dept elec invt natl ph vs"
)
BEFORE_A_NUMBER = _any_case("art ca fig figs no nos op pp prop")
SENTENCE_OPENER = _capitalised(
    "a about according additionally after an as at but earlier he her here however if in it last many more mr. ms. "
    "now once one other our she since so some such that the their then there these they this we what when while yet you"
)
FILE_TYPE = _any_case(
    "bat bmp c cgi class cpp dll doc docx exe gif gz h htm html jar java jpeg jpg mov mp3 pdf php pl png ppt ps py "
    "sql tar txt wav x xml zip"
)

# The rule that covers the most text wins, counting what must follow it. In a tie, the first wins.
RULES = (
    # Contractions
    Rule(f"(?={_any_case(' '.join(FUSED))})...", before="(?i:not|na|ta|me)"),
    Rule("'[tT]", before="(?i:is|was)"),
    Rule(WORD, before=CLITIC),
    Rule("[A-Za-z]*[A-MO-Za-mo-z]", before=NOT),
    Rule(WORD),
    # Words that keep their apostrophe
    Rule(f"{APOSTROPHE}(?i:n{APOSTROPHE}|em|till?|cause|[2-9]0s)"),
    Rule("'[nN]", before=r"\s"),
    Rule("[’\x92][nN]"),
    Rule(f"(?i:dunkin|somethin|ol|[ldj]){APOSTROPHE}"),
    Rule(f"[yY]{APOSTROPHE}", before=LETTER),
    Rule(f"[A-HJ-XZn]{ANY_APOSTROPHE}{LETTER}{{2,}}"),
    Rule(f"{LETTER}+[aeiouyAEIOUY]{ANY_APOSTROPHE}[aeiouA-Z]{LETTER}*"),
    Rule(_any_case("c'mon cap'n c'est cont'd. e'er ev'ry li'l nat'l nor'easter o'o s'mores")),
    # Addresses
    Rule(TAG),
    Rule(r"""(?i:https?)://[^\s"<>|(){}]+[^\s"<>|.!?(){},-]"""),
    Rule(rf"""(?i:www)\.(?:[^\s"<>|.!?(){{}},]+\.)+[A-Za-z]{{2,4}}(?:/{_PATH})?"""),
    Rule(rf"""(?:[^\s"`'<>|.!?(){{}}$,-_]+\.)+(?i:com|net|org|edu)(?:/{_PATH})?"""),
    Rule(r"""<?[A-Za-z0-9][^\s"<>|(){}]*@(?:[^\s"<>|(){}.]+\.)*[^\s"<>|(){}.]+>?"""),
    Rule(f"@[A-Za-z_][A-Za-z_0-9]*|#(?:{LETTER}|{_ACCENT})+"),
    Rule(f"{CLITIC}|{NOT}", before="[^A-Za-z]", spell=_plain_quotes),
    Rule(f"(?!'){CLITIC}|{NOT}", spell=_plain_quotes),
    # Numbers
    Rule(r"\d{1,2}[-/]\d{1,2}[-/]\d{2,4}"),
    Rule(r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)"),
    Rule("[⁺⁻₊₋]?(?:[⁰¹²³⁴-⁹]+|[₀-₉]+)"),
    Rule(r"(?:\d{1,4}[- \xa0])?\d{1,4}(?:\\?/|⁄)\d{1,4}"),
    Rule("[¼½¾⅓⅔]", spell=_plain_fraction),
    Rule(rf"{APOSTROPHE}\d\d", before=r"\s"),
    Rule(  # This is a telephone number.
        r"(?:\(\d{2,3}\)[ \xa0]?|\+{0,2}(?:\d{2,4}[- \xa0])?\d{2,4}[- \xa0])\d{3,4}[- \xa0]?\d{3,5}",
        spell=_name_parentheses,
    ),
    Rule(r"[A-Z]*\$|[cCfF]#|[cC]\+\+"),
    Rule("[€¤₠\x80]", spell=lambda _: "$"),
    Rule("£", spell=lambda _: "#"),
    Rule("¢", spell=lambda _: "cents"),
    # Abbreviations
    Rule("[A-Za-z]", before=rf"\.\s+(?:{SENTENCE_OPENER}|{TAG})\s"),
    # Stanford's tokenizer looks into the next caption here. Most captions with capitals begin with a sentence opener.
    Rule("[A-Z]", before=r"\.\s*\n"),
    Rule(rf"(?:{AFTER_A_NAME})\.", before=r"[\s\S]{0,2}"),
    Rule(rf"(?:{TITLE}|{INITIALS}|[A-Za-z])\."),
    Rule(rf"{BEFORE_A_NUMBER}\.", before=r"\s?\d"),
    Rule(rf"{ALPHANUMERIC}+(?:\.{ALPHANUMERIC}+)*\.{FILE_TYPE}", before=r"[\s.?!,]"),
    *(Rule(rf"{word}\.", before="[,;:、]") for word in (WORD, COMPOUND, DOTTED_COMPOUND)),
    Rule(rf"{COMPANY}\.", before="[,;:、]", spell=_plain_ampersands),
    # Compounds
    Rule(COMPOUND),
    Rule(DOTTED_COMPOUND),
    Rule(COMPANY, spell=_plain_ampersands),
    Rule(rf"{_SLASHED_PART}(?:\\?/{_SLASHED_PART}){{1,2}}"),
    Rule(_any_case("anti- pro- s&p-500 s&ls -lrb- -rrb- -lsb- -rsb- -lcb- -rcb-")),
    # Faces
    Rule(r"[<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]]", before="[^A-Za-z0-9]", spell=_name_parentheses),
    Rule(r"[-^x=~<>']_[-^x=~<>']|\([-^x=~<>'][_.]?[-^x=~<>']\)", spell=_name_parentheses),
    # Punctuation and symbols
    Rule(r"[()\[\]{}]", spell=_name_brackets),
    Rule("''|[`‘’‚‛“”„‟‹›«»\x91-\x94]{1,2}|'|&apos;", spell=_plain_quotes),
    Rule('"|&quot;', spell=lambda _: "''"),
    Rule(r"\.{3,5}|(?:\.[ \xa0]){2,4}\.|…", spell=lambda _: "..."),
    Rule("-{2,4}|[–—―\x96\x97]|(?i:&[mn]dash;)", spell=lambda _: "--"),
    Rule("(?i:&(?:amp|lt|gt|nbsp);)", spell=lambda entity: html.unescape(entity.lower()).strip()),
    Rule(r"&#\d+;|[?!]+|-+|_+|#+|@+|\*+|(?:\\\*){1,3}|<<|>>"),
    Rule(
        r"[!-~¡-¬®-÷\u060c\u061b\u061f\u0964‖‗†-‣‰-‸※‾-⁂⁄⁺-⁾₊-₎₤\u2100-\u214f⅕-⅞\u2190-\u2bff、。・\uff01-\uff65￠￡￥￦]"
    ),
)
