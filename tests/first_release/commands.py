"""The commands that the first release was given. Their paths are relative to the folder of unpacked files."""

from typing import NamedTuple

SMALL = "--model.width=8 --model.heads=2 --model.depth=1"
DEEP = "--model.width=8 --model.heads=2 --model.depth=2"
VIT = (
    "--model.tower=test_vit --model.image_size=16 --model.pool=2 "
    '--model.tower_options={"embed_dim":8,"depth":1,"patch_size":4}'
)

CAPTIONS = "--data.annotations=data/captions.csv"
SHARDS = "pretrain --data.shards=data/shards"
ON_IMAGES = f"finetune coco {CAPTIONS} --data.images=data/images"
ON_REGIONS = f"finetune coco {CAPTIONS} --data.images=data/regions"
ON_FRAMES = f"finetune video {CAPTIONS} --data.videos=data/frames"
ON_CLIPS = f"finetune video {CAPTIONS} --data.videos=data/clips"
VQA = "finetune vqa --data.questions=data/questions.json --data.images=data/regions"
DENSE = "finetune dense --data.annotations=data/events.json --data.videos=data/long --model.window=8"
GROUND = "finetune ground --data.annotations=data/entities --data.images=data/images"
GROUND_CLIPS = "finetune ground --data.annotations=data/clip_boxes.json --data.videos=data/clips"

SHARDING = [
    "shard data/captions.csv --images=data/images --output=data/shards --samples_per_shard=9",
    "shard data/captions.csv --images=data/images --output=data/nested",
    "shard data/captions.csv --images=data/images --output=data/nested/val --split=val",
    "shard data/long_captions.csv --images=data/images --output=data/long_shards",
]

IMAGES, CLIPS = "data/images/{}.png", "data/clips/{}.mkv"
REGIONS, FRAMES = "data/regions/{}.npz", "data/frames/{}.npy"


class StoredModel(NamedTuple):
    command: str
    media: str
    abilities: tuple[str, ...] = ("captions", "saliency")


IMAGE_BASELINES = (
    *("show_and_tell", "m_rnn", "lrcn", "soft_attention", "hard_attention", "semantic_attention"),
    *("adaptive_attention", "up_down", "aoa", "x_linear", "transformer", "object_relation", "meshed_memory"),
)
VIDEO_BASELINES = ("mean_pool", "temporal_attention", "s2vt", "hrne")

MODELS = {
    "pretrained": StoredModel(f"{SHARDS} {DEEP} {VIT}", IMAGES),
    "contrastive": StoredModel(f"{SHARDS} {SMALL} {VIT} --contrastive=1", IMAGES, ("captions", "search")),
    "captioner": StoredModel(
        f"finetune coco --data.annotations=data/styles.csv --data.images=data/regions {DEEP} --limit_words=true",
        REGIONS,
        ("captions", "styles", "saliency"),
    ),
    "from_bert": StoredModel(f"{ON_REGIONS} --model.bert=published/bert", REGIONS),
    "from_git": StoredModel(f"{ON_IMAGES} --init=published/git", IMAGES),
    "frozen_tower": StoredModel(f"{ON_IMAGES} --init=models/pretrained --model.freeze_tower=true", IMAGES),
    "video_topics": StoredModel(f"{ON_FRAMES} {SMALL} --topics=3 --limit_words=true", FRAMES),
    "video_clips": StoredModel(f"{ON_CLIPS} {SMALL} {VIT}", CLIPS),
    "vqa_classify": StoredModel(f"{VQA} {SMALL}", REGIONS, ("answers",)),
    "vqa_write": StoredModel(f"{VQA} {SMALL} --objective=write --limit_words=true", REGIONS, ("answers",)),
    "dense": StoredModel(f"{DENSE} {SMALL} --limit_words=true", "data/long/{}.npy", ("events",)),
    "ground": StoredModel(f"{GROUND} {SMALL} {VIT}", IMAGES, ("captions", "boxes")),
    "ground_clips": StoredModel(f"{GROUND_CLIPS} {SMALL} {VIT} --limit_words=true", CLIPS, ("captions", "boxes")),
    **{name: StoredModel(f"{ON_REGIONS} {DEEP} --architecture={name}", REGIONS) for name in IMAGE_BASELINES},
    **{name: StoredModel(f"{ON_FRAMES} {DEEP} --architecture={name}", FRAMES) for name in VIDEO_BASELINES},
    "s2vt_flow": StoredModel(
        f"{ON_FRAMES} {DEEP} --architecture=s2vt --data.flow=data/flow", "data/both_streams/{}.npz"
    ),
    "up_down_tower": StoredModel(f"{ON_IMAGES} {SMALL} {VIT} --architecture=up_down --limit_words=true", IMAGES),
}
