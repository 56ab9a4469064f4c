import json
import random
import re

import pytest

from vlp.metrics.ptb import tokenize

TRICKY = """\
He can't, won't and CANNOT; they're gonna say it's O'Neil's, the dogs' or y'all's
It isn’t “rock ’n’ roll” at 5 o’clock, ma'am, in the '90s or the 1990's
'Tis a 'red' sign that says "Don't Walk" and 'empty'
Mr. Smith Jr. of St. Louis, Mo. met Dr.Who at 10 a.m. on Main Ave., U.S.A.
The U.S.-led team vs. Acme Inc.the Ph.D. in No. 5, fig. 3, etc.A man said no. Wash. wash.
Plan B. The plan b. then John F. Kennedy
Add 1/2, 1 1/2 or 2-3/4 cups, ½ or 1¼, 24/7 and/or w/o a/b/c/d on 12/25/2012
A 5'10" man pays $5.50, US$3, £2, €1,000.50 or 5¢ for a 3.5-inch 3.5mm x² at 3:30pm, 50% off at -5°F
A dog (brown) [big] {old} <b>barks</b> :) at (555) 555-1234
CAFÉ naïve piñata São Ångström cafe\u0301 한국어 ΟΔΟΣ a😀b soft\xadhyphen
A dog.The cat,a bird;a fish:a cow!Why?Because.,red,white-blue
Wait... what?! a--b a—b - anti- t-shirt a_b . . . so…
AT&T at&t M&M's B&amp;W &quot;x&quot; it&apos;s C++ #1 #tag @home a@b.com
See www.example.com/a?b=c, http://example.org/x. or img1.jpg
"""


@pytest.mark.parametrize(
    ("caption", "tokens"),
    [
        ("A dog,  running.\n", "a dog running"),
        ("The man's dog doesn't bark", "the man 's dog does n't bark"),
        ("You cannot (really)", "you can not -lrb- really -rrb-"),
        ("1 1/2 cups on Main St.", "1\xa01/2 cups on main st."),
        ("No. 5\r\non a door", "no. 5 on a door"),
        ("The letter B.", "the letter b"),
        (" ... ", ""),
        ("", ""),
    ],
)
def test_worked_cases(caption, tokens):
    assert tokenize(caption) == tokens


def differences(captions, expected):
    return [
        (caption, tokens) for caption, tokens in zip(captions, expected, strict=True) if tokenize(caption) != tokens
    ]


def test_tricky_sentences_in_any_case_are_cut_as_java_does(java_tokenize):
    captions = TRICKY.splitlines() + TRICKY.lower().splitlines() + TRICKY.upper().splitlines()[:-2]
    assert differences(captions, java_tokenize(captions)) == []


def test_random_jumbles_are_cut_as_java_does(java_tokenize):
    words = "dog Dog DOG a A I s t n o The no St Mr etc can not is don 1 12 90 1990 5th café u.s. com 's n't"
    pieces = [*words.split(), *".,'-/" * 3, *" " * 10, *'"()[]!?:;&$%#@*+=_’“”‘–—…½°`<>']
    rng = random.Random(0)
    captions = [f"so {''.join(rng.choices(pieces, k=rng.randint(2, 7)))} on" for _ in range(3000)]
    assert differences(captions, java_tokenize(captions)) == []


def test_real_captions_are_cut_as_java_does(java_tokenize, real_data, coco_captions):
    def column(file, index):
        return [line.split("\t")[index] for line in (real_data / file).read_text().splitlines()]

    def loaded(file):
        return json.loads((real_data / file).read_bytes())

    captions = [
        *(caption for captions in coco_captions.values() for caption in captions),
        *column("flickr8k/Flickr8k.token.txt", 1),
        *(sentence["caption"] for sentence in loaded("msrvtt/videodatainfo.json")["sentences"]),
        *column("conceptual_captions/cc3m_validation_2000.tsv", 0),
        *(sentence for video in loaded("dense/activitynet_val_1.json").values() for sentence in video["sentences"]),
        *(question["question"] for question in loaded("vqa/train_questions.json")["questions"]),
    ]
    # After a last single letter, whether Java keeps the full stop depends on the next caption.
    different = differences(captions, java_tokenize(captions))
    assert [caption for caption, _ in different if not re.search(r" [A-Z]\.\s*$", caption)] == []
    assert len(different) <= 3
