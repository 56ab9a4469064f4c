import pytest
import torch
import transformers
from helpers import captions_as_text, new_model, random_pixels

from vlp.data.batch import pack
from vlp.data.media.tensors import VisualFeatures, join, whole_boxes
from vlp.data.text.sequences import IGNORE_INDEX, TokenSequence
from vlp.models.build import new_network
from vlp.models.config import ModelConfig
from vlp.models.kv_cache import Prefix

CAPTIONS = [[[5, 6, 7, 1], [8, 1]], [], [[9, 10, 11, 12, 13, 1]]]


@pytest.fixture(scope="module")
def network():
    network = new_model(tower="test_vit", tower_options={"depth": 1, "patch_size": 8}).network
    torch.nn.init.normal_(network.projector.summary, std=0.1)
    return network


def losses(network, visual, captions):
    text = captions_as_text(captions)
    return network(visual, text)[text.targets != IGNORE_INDEX]


def test_a_shared_prefix_equals_separate_ones(network):
    pixels = random_pixels(3)

    def with_gradient(compute):
        network.zero_grad()
        (found := compute()).sum().backward()
        return found, [parameter.grad.clone() for parameter in network.parameters()]

    def separately():
        pairs = [(row, caption) for row, captions in enumerate(CAPTIONS) for caption in captions]
        return torch.cat(
            [
                losses(network, network.see(pixels._replace(values=pixels.values[[row]])), [[caption]])
                for row, caption in pairs
            ]
        )

    shared = with_gradient(lambda: losses(network, network.see(pixels), CAPTIONS))
    torch.testing.assert_close(shared, with_gradient(separately), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_cached_decoding_equals_uncached_when_beams_are_reordered(network):
    visual = network.see(random_pixels(2))
    generator = torch.Generator().manual_seed(0)
    state, past = network.start(visual, 3), torch.zeros(2, 3, 1, dtype=torch.long)
    for _ in range(5):
        log_probs = network.step(state, past[..., -1]).log_softmax(-1)
        words = torch.randint(4, 200, (2, 3, 1), generator=generator)
        past = torch.cat([past, words], dim=2)
        uncached = losses(network, visual, past[..., 1:].tolist()).view(2, 3, -1)[..., -1:]
        torch.testing.assert_close(-log_probs.gather(2, words), uncached, atol=1e-4, rtol=1e-4)
        parents = torch.randint(3, (2, 3), generator=generator)
        state.reorder(parents)
        past = past.take_along_dim(parents[..., None], dim=1)


@torch.no_grad()
@pytest.mark.parametrize("bidirectional", [False, True])
def test_only_a_bidirectional_token_sees_later_ones_and_none_sees_another_caption(network, bidirectional):
    visual = network.see(random_pixels(1))

    def read(third):
        other = TokenSequence([0, 20, 21], [1, 1, 1], True)
        return network.read(visual, pack([[other, TokenSequence([0, 5, third, 7], [1] * 4, bidirectional), other]]))[
            :10
        ]

    changed = (read(6) != read(60)).any(dim=1).tolist()
    assert changed == [False] * 3 + [bidirectional] * 2 + [True] * 2 + [False] * 3


@torch.no_grad()
def test_the_words_see_the_image(network):
    first, second = losses(network, network.see(random_pixels(2)), [[[5, 6]], [[5, 6]]]).view(2, 2)
    assert (first != second).all()


@torch.no_grad()
def test_padded_regions_change_nothing(network):
    regions = [VisualFeatures(torch.randn(1, count, 64), whole_boxes(1, count)) for count in (2, 7)]
    together = losses(network, join(regions), [[[5, 6, 1]], [[7, 1]]])
    torch.testing.assert_close(together[:3], losses(network, regions[0], [[[5, 6, 1]]]))


@torch.no_grad()
def test_on_text_alone_the_stack_is_bert():
    name, sentences = "sentence-transformers/all-MiniLM-L6-v2", ["A dog's t-shirt.", "Two cats sleep on a warm sofa"]
    network, tokenizer = new_network(ModelConfig(bert=name))
    bert, theirs = transformers.BertModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    inputs = theirs(sentences, padding=True, return_tensors="pt")
    expected = bert(**inputs).last_hidden_state[inputs["attention_mask"].bool()]

    tokens = [[tokenizer.specials.start, *tokenizer.encode(one), tokenizer.specials.end] for one in sentences]
    nothing = [torch.zeros(1, 12, 0, 32)] * 6
    ours = network.eval().stack.read_text(
        pack([[TokenSequence(one, one, True) for one in tokens]]), Prefix(nothing, nothing, torch.zeros(1, 384), None)
    )
    torch.testing.assert_close(ours[: len(expected)], expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_berts_masked_word_head_is_kept(tmp_path):
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=20
    )
    bert = transformers.BertForMaskedLM(config).eval()
    for parameter in bert.cls.predictions.parameters():
        parameter.normal_()
    bert.save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "d"]
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    network, _ = new_network(ModelConfig(bert=str(tmp_path)))
    hidden = torch.randn(3, 16)
    torch.testing.assert_close(network.head.logits(hidden, network.stack.words.weight), bert.cls(hidden))
