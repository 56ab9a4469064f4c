"""The loss of finding a window's events and of describing them."""

from torch import Tensor

from vlp.data.batch import Batch
from vlp.data.media.tensors import VisualFeatures, as_clips, as_frames
from vlp.models.flops import visual_token_count
from vlp.objectives.language_modelling import LanguageModelling
from vlp.tasks.events.head import EventHead, as_timeline
from vlp.tasks.events.samples import WindowText


class EventPrediction(LanguageModelling):
    """Times are predicted from the whole window, and each sentence from its event's frames.

    The vision encoder runs once. The language model runs twice, since the two kinds of prefix differ in length.
    """

    def sums(self, visual: VisualFeatures, batch: Batch) -> dict[str, Tensor]:
        text: WindowText = batch.text
        window = EventHead.of(self.network).window
        lengths = [windows[0].length if windows else window for windows in batch.texts]
        loss = self.text_loss(as_timeline(self.network, visual, lengths), text.spans)
        if text.sentences is not None and text.frames is not None:
            loss = loss + self.text_loss(as_clips(as_frames(visual, window), text.frames), text.sentences)
        return {"loss": loss}

    def language_flops(self, batch: Batch) -> float:
        """Count it as if every prefix had the mean length of the windows' and the events'."""
        window, frames = EventHead.of(self.network).window, batch.text.frames
        prefixes, visual_tokens = len(batch.keys), len(batch.keys) * window
        if frames is not None:
            prefixes += len(frames)
            visual_tokens += frames.numel() * visual_token_count(self.network, batch.inputs) // window
        return self.network.flops(prefixes, visual_tokens // prefixes, batch.tokens, batch.pairs)
