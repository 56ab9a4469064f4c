"""Finding a long video's events, and describing them."""

from torch import Tensor

from vlp.data.batch import Batch
from vlp.data.media.tensors import VisualFeatures, as_clips, as_frames
from vlp.models.unified import UnifiedModel
from vlp.objectives.language_modelling import LanguageModelling


class EventPrediction(LanguageModelling):
    """Times are predicted from the whole window, and each sentence from its event's frames. The tower runs once."""

    network: UnifiedModel

    def sums(self, visual: VisualFeatures, batch: Batch) -> dict[str, Tensor]:
        size = self.network.spec.config.window
        lengths = [windows[0].length if windows else size for windows in batch.texts]
        loss = self._loss(self.network.as_timeline(visual, lengths), batch.text)
        if batch.excerpts:
            loss = loss + self._loss(as_clips(as_frames(visual, size), batch.excerpts.frames), batch.excerpts.text)
        return {"loss": loss}
