"""Reading Flickr30k Entities into samples."""

import pytest
from helpers import write_tar

from vlp.data.annotations.entities import read_entities
from vlp.data.records import Phrase
from vlp.errors import UserError
from vlp.tasks.grounding.entries import entity_entries


def test_entities_are_read_from_an_archive(tmp_path):
    box = "<bndbox><xmin>0</xmin><ymin>10</ymin><xmax>50</xmax><ymax>100</ymax></bndbox>"
    xml = (
        f"<a><size><width>200</width><height>100</height></size><object><name>7</name><name>8</name>{box}</object></a>"
    )
    line = "\ufeff[/EN#7/people/other A man] in [/EN#9/scene the rain] waves [/EN#8/bodyparts his hand] .\r\n\r\n"
    path = write_tar(tmp_path / "e.tar", [("x/Annotations/1.xml", xml), ("x/Sentences/1.txt", line)])
    ((caption,),) = read_entities(path).values()
    assert " ".join(caption.words) == "A man in the rain waves his hand ."
    assert caption.phrases == (Phrase(0, 2, ((0, 0.1, 0.25, 1),)), Phrase(6, 8, ((0, 0.1, 0.25, 1),)))
    with pytest.raises(UserError, match="lacks the sentences or the boxes of 2"):
        read_entities(path, {"1", "2"})


def test_the_real_entities_give_the_published_baseline(real_data):
    folder = real_data / "flickr8k"
    entries = entity_entries(folder / "entities.tar.xz", folder / "images", folder / "Flickr_8k.testImages.txt")
    samples = [entry.sample for entry in entries]
    phrases = [phrase for sample in samples for caption in sample.texts for phrase in caption.phrases]
    hits = sum(
        any(left <= 0.5 <= right and top <= 0.5 <= bottom for left, top, right, bottom in phrase.boxes)
        for phrase in phrases
    )
    assert (len(phrases), 100 * hits / len(phrases)) == (13_063, pytest.approx(54.5, abs=0.05))
