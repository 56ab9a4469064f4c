import pytest

from vlp.data.records import Event
from vlp.metrics.captions import score_captions
from vlp.metrics.cider import CiderReward
from vlp.metrics.dense import score_dense
from vlp.metrics.diversity import score_diversity
from vlp.metrics.objects import word_f1
from vlp.metrics.ptb import tokenize
from vlp.metrics.ter import ter

SENTENCES = {
    "Chinese": ["白猫睡在沙发上。", "几艘小船停靠港口。"],
    "Japanese": ["白い猫がソファーで寝ている。", "小さなボートは港にあります。"],
    "Thai": ["แมวสีขาวนอนบนโซฟา", "เรือเล็กจอดที่ท่า"],
    "Lao": ["ແມວສີຂາວນອນຢູ່", "ເຮືອນ້ອຍຈອດທີ່ທ່າ"],
    "Khmer": ["ឆ្មាពណ៌សកំពុងដេក។", "ទូកតូចចតនៅផែ។"],
    "Burmese": ["ကြောင်ဖြူအိပ်နေသည်။", "လှေငယ်ဆိပ်ကမ်းမှာ။"],
}
every_script = pytest.mark.parametrize("sentences", SENTENCES.values(), ids=SENTENCES)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("「白猫」，睡了！", "白 猫 睡 了"),
        ("2件Ｔ恤，３．５kg的 Dog's toy", "2 件 t 恤 3.5 kg 的 dog 's toy"),
        ("ｹﾞｰﾑ・人々か\u3099𠮷", "ゲ ー ム 人 々 が 𠮷"),
        ("ឆ្មា\u200bស។", "ឆ ្ ម ា ស"),
        ("흰 고양이가 잔다。", "흰 고양이가 잔다 。"),
        ("Белая кошка, café", "белая кошка café"),
        ("ca\u0323 phe\u0302", "ca\u0323 phe\u0302"),
    ],
)
def test_only_unspaced_scripts_are_split_into_characters(text, tokens):
    assert tokenize(text) == tokens
    assert tokenize(tokens) == tokens


@every_script
def test_perfect_captions_get_perfect_scores(sentences):
    predictions = dict(enumerate(sentences))
    scores = score_captions(predictions, {image: [text] for image, text in predictions.items()}).overall
    assert scores == pytest.approx(dict.fromkeys(scores, 100) | {"CIDEr": 1000})


@every_script
def test_the_reward_grows_with_how_much_is_right(sentences):
    truth, other = sentences
    reward = CiderReward([[truth], [other]])
    ((whole, most, half, wrong),) = reward([[truth, truth[2:], truth[4:], other]], [[True] * 4], [[truth]])
    assert whole == pytest.approx(10)
    assert whole > most > half > wrong


@every_script
def test_events_are_scored_by_character(sentences):
    events = [Event(10 * number, 10 * number + 5, text) for number, text in enumerate(sentences)]
    scores = score_dense({"video": events}, {"video": [events]}).overall
    assert (scores["BLEU-4"], scores["paragraph BLEU-4"], scores["CIDEr"]) == pytest.approx((100, 100, 1000))


def test_diversity_edits_and_words_are_counted_by_character():
    assert score_diversity([["白猫睡觉", "黑猫睡觉"]])["distinct-1"] == 100 * 5 / 8
    assert word_f1({1: "白猫睡觉"}, {1: ["小猫在睡觉"]}, ["睡觉"]) == {"F1 睡觉": 100}
    pytest.importorskip("sacrebleu")
    assert ter({1: "白猫睡觉"}, {1: ["黑猫睡觉"]})[0] == 25
