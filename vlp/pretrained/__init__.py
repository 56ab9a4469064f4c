"""A model as users hold it: loading, saving, captioning and answering."""

from vlp.tasks.vqa.inference import Answer
from vlp.tasks.captioning.inference import Caption
from vlp.tasks.events.inference import paragraph
from vlp.tasks.grounding.inference import Region
from vlp.pretrained.model import Model
from vlp.pretrained.store import load

__all__ = ["Answer", "Caption", "Model", "Region", "load", "paragraph"]
