"""The unified encoder-decoder: one transformer that reads an image and writes about it."""

from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from vlp.data.batch import PackedText, pack, to_device
from vlp.data.media.tensors import VisualFeatures
from vlp.data.text.sequences import prompted_sequence
from vlp.errors import UserError
from vlp.models.captioner import Policy, Prompts
from vlp.models.kv_cache import KVCache
from vlp.models.language import language_family
from vlp.models.language.base import LanguageModel, TextInput
from vlp.models.lm_head import LMHead
from vlp.models.masks import AttentionLayout, after_prefix, prefix_and_text_layout
from vlp.models.network import Network
from vlp.models.prefix import Prefix, in_chat_template
from vlp.models.projector import LinearProjector, Projector, dtype_of, masked_mean
from vlp.models.spec import ModelSpec, Weights
from vlp.models.weights import load_strictly


@dataclass
class UnifiedState:
    """What the unified model remembers during generation."""

    cache: KVCache
    summary: Tensor  # [images, width]
    prefix_lengths: Tensor  # [images]

    def reorder(self, parents: Tensor) -> None:
        self.cache.reorder(parents)

    def keep(self, images: Tensor) -> None:
        self.cache.keep(images)
        self.summary, self.prefix_lengths = self.summary[images], self.prefix_lengths[images]


class UnifiedModel(Network):
    """Unified VLP (Zhou et al. 2020): one language model, whose attention mask decides whether it encodes or decodes.

    It departs from the paper in three ways. A vision encoder that is trained end to end replaces the detector. Causal
    language modelling replaces masked seq2seq, so every token is trained. And the image never attends to the text.
    """

    def __init__(self, spec: ModelSpec, backbone: nn.Module | None) -> None:
        super().__init__(spec, backbone)
        self.projector = LinearProjector(spec) if spec.chat else Projector(spec)
        self.language_model: LanguageModel = language_family(spec.language_model.family).Model(spec.language_model)
        self.lm_head = LMHead(spec.language_model)
        self._initialise()
        self.tie_weights()

    def forward(
        self, visual: VisualFeatures, text: PackedText, smoothing: float = 0.0, policy: Policy | None = None
    ) -> Tensor:
        hidden = self.hidden_states(self.prefix(visual), text)
        return self.lm_head(hidden.index_select(0, text.target_indices), text.targets, smoothing, policy)

    def prefill(self, visual: VisualFeatures, prompts: Prompts, beams: int = 1) -> tuple[UnifiedState, Tensor]:
        """Read the prefixes and all the prompts in one pass. Return the state, and the logits after each prompt."""
        prefix = self.prefix(visual)
        text, state, last_tokens = self.prepare_prefill(prefix, prompts, beams)
        return state, self.lm_head(self.hidden_states(prefix, text, state.cache)[last_tokens])

    def decode_step(self, state: UnifiedState, tokens: Tensor) -> Tensor:
        """Read [images, beams] tokens, and return the logits of the next: [images, beams, vocabulary]."""
        return self.lm_head(self.next_hidden_states(state, self.language_model.token_embedding(tokens)))

    def prefix(self, visual: VisualFeatures) -> Prefix:
        """Return what the language model reads of each image: its visual tokens, in a chat model's template."""
        prefix = self.projector(visual)
        if not self.spec.chat:
            return prefix
        return in_chat_template(prefix, visual, self.spec.chat, self.language_model.token_embedding)

    def hidden_states(
        self,
        prefix: Prefix,
        text: PackedText,
        cache: KVCache | None = None,
        token_vectors: Tensor | None = None,
        added: Tensor | float = 0.0,
    ) -> Tensor:
        """Return the language model's output for each packed token: [packed, width].

        A head that has tokens of its own gives all `token_vectors` itself. `added` joins the image's summary.
        """
        if token_vectors is None:
            token_vectors = self.language_model.token_embedding(text.tokens)
        conditioning = prefix.summary.index_select(0, text.image_of_tokens) + added
        inputs = TextInput(token_vectors, text.positions, text.bidirectional, conditioning)
        layout = prefix_and_text_layout(prefix, text, self.spec.language_model.causal_prefix)
        return self.language_model(prefix.tokens, inputs, layout, cache)

    def next_hidden_states(self, state: UnifiedState, token_vectors: Tensor, added: Tensor | float = 0.0) -> Tensor:
        """Read one more token for each beam. This takes and returns [images, beams, width]."""
        positions = state.cache.positions
        # A beam that has finished is still fed tokens while others go on, and may run past the last position.
        last_position = self.spec.language_model.max_positions - 1
        text_positions = (positions - state.prefix_lengths[:, None]).clamp(max=last_position).flatten()
        conditioning = (state.summary[:, None] + added).expand_as(token_vectors).flatten(0, 1)
        inputs = TextInput(token_vectors.flatten(0, 1), text_positions, torch.zeros_like(text_positions), conditioning)
        layout = AttentionLayout(positions.flatten(), text_mask=state.cache.extend())
        return self.language_model(None, inputs, layout, state.cache).unflatten(0, positions.shape)

    def prepare_prefill(self, prefix: Prefix, prompts: Prompts, beams: int) -> tuple[PackedText, UnifiedState, Tensor]:
        """Return the packed prompts, a state with an empty cache, and each prompt's last token: [images, prompts]."""
        most = max(map(len, prompts))
        filled = [[*row, *[[0]] * (most - len(row))] for row in prompts]
        text = pack([[prompted_sequence(list(prompt), [0]) for prompt in row] for row in filled])
        text = to_device(text, prefix.tokens.device)
        sequences = torch.arange(len(prompts) * most, device=prefix.tokens.device).view(-1, most)
        visible = sequences.repeat_interleave(beams, dim=1)[:, :, None] == text.sequence_ids[:, None, :]
        cache = KVCache(self.spec.language_model.depth, after_prefix(prefix, visible))
        return text, UnifiedState(cache, prefix.summary, prefix.lengths), text.target_indices[sequences]

    def empty_prefix(self, rows: int, device: torch.device) -> Prefix:
        """Return the prefix for text that is read with no image."""
        summary = torch.zeros(rows, self.spec.language_model.width, dtype=dtype_of(self.projector), device=device)
        no_tokens = summary[:, None][:, :0]
        return Prefix(no_tokens, summary, None, no_tokens)

    def pooled(self, visual: VisualFeatures) -> Tensor:
        prefix = self.projector(visual)
        return masked_mean(prefix.tokens, visual.shown) + prefix.summary

    def flops(self, images: int, visual_tokens: int, text_tokens: int, sequences: int) -> float:
        width, depth = self.spec.language_model.width, self.spec.language_model.depth
        block, each_key = self.language_model.block_flops(), 4 * width
        # Of the last block's work on the prefix, only the keys and values are of use.
        last_block_and_projector = 2 * width * (2 * width + self.spec.feature_width)
        visual_token = (depth - 1) * (block + each_key * visual_tokens) + last_block_and_projector
        text_token = depth * (block + each_key * (visual_tokens + text_tokens / max(1, sequences)))
        return images * visual_tokens * visual_token + text_tokens * text_token

    def start_from(self, pretrained: Weights) -> None:
        if pretrained:
            name = str(self.spec.architecture.bert or self.spec.architecture.lm)
            load_strictly(self, pretrained, name, may_be_new=("projector.", "lm_head."), loaded=("vision_encoder.",))
        if isinstance(self.projector, Projector):
            self.language_model.initialise_visual_norm(self.projector.norm)

    def tie_weights(self) -> None:
        if self.spec.language_model.tied_head:
            self.lm_head.weight = self.language_model.token_embedding.weight

    def _initialise(self) -> None:
        spread = (3 * self.spec.language_model.width) ** -0.5  # At BERT's width, this is BERT's 0.02.
        for module in chain(self.projector.modules(), self.language_model.modules(), self.lm_head.modules()):
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=spread)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        if isinstance(self.projector, Projector):
            nn.init.zeros_(self.projector.summary.weight)


def require_unified(network: Network) -> UnifiedModel:
    """Return the network as the unified model, or raise if it is a baseline."""
    if not isinstance(network, UnifiedModel):
        raise UserError(f"{network.spec.architecture.decoder} only writes captions; this needs the unified model")
    return network


def sequence_means(hidden: Tensor, text: PackedText) -> Tensor:
    """Turn [packed, width] into [targets, width]: for each target, the mean over the sequence that it belongs to."""
    rows = text.in_rows(hidden)
    same_sequence = (text.sequence_ids[:, :, None] == text.sequence_ids[:, None, :]).to(rows.dtype)
    return text.at_targets(same_sequence / same_sequence.sum(dim=2, keepdim=True) @ rows)
