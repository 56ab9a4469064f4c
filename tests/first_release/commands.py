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
IN_STYLES = "finetune coco --data.annotations=data/styles.csv --data.images=data/regions"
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
        f"{IN_STYLES} {DEEP} --limit_words=true",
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

STOPPED_AFTER = 3
SIX_STEPS = "--train.steps=6 --train.batch_size=4 --train.learning_rate=0.03 --train.log_every=1 --train.eval_every=6"
NEW = f"{SMALL} --limit_words=true"


def _captions_in(file, images="regions"):
    return f"finetune coco --data.annotations=data/{file} --data.images=data/{images} {NEW}"


# None names --model.max_tokens or --decoding.max_length, whose defaults must come from the run.
STOPPED_RUNS = {
    "pretrain_long_captions": f"pretrain --data.shards=data/long_shards {SMALL} {VIT} --patch_drop=0.5",
    "pretrain_nested_val_shards": (
        f"pretrain --data.shards=data/nested --data.val_shards=data/nested/val {SMALL} {VIT}"
    ),
    "coco_long_captions": _captions_in("long_captions.csv"),
    "coco_vizwiz": _captions_in("vizwiz.json"),
    "coco_several_columns": _captions_in("several_columns.csv"),
    "coco_all_styled": _captions_in("all_styled.csv"),
    "coco_renamed_copy": f"{_captions_in('with_a_copy.csv', 'images')} {VIT}",
    "coco_no_splits": _captions_in("no_splits.csv"),
    "coco_hold_out_0": f"{_captions_in('no_splits.csv')} --data.hold_out=0",
    "coco_init_frozen_tower": f"{ON_IMAGES} --init=models/frozen_tower",
    "coco_baseline": f"{ON_REGIONS} {NEW} --architecture=up_down",
    "video_topics": f"{ON_FRAMES} {NEW} --topics=3",
    "vqa_classify": f"{VQA} {SMALL}",
    "vqa_write": f"{VQA} {NEW} --objective=write",
    "dense": f"{DENSE} {NEW}",
    "ground": f"{GROUND} {NEW} {VIT}",
}
FINISHED_RUN = f"{ON_REGIONS} {NEW} {SIX_STEPS} --decoding.max_length=10"

FIFTY_STEPS = (
    "--train.steps=50 --train.batch_size=4 --train.learning_rate=0.003 --train.log_every=1 --train.eval_every=50"
    " --decoding.max_length=10"
)

# Each starts from a model that has the heads it needs, so that no weight is drawn at random.
TRAININGS = {
    "pretrain": f"{SHARDS} --init=models/pretrained",
    "pretrain_contrastive": f"{SHARDS} --init=models/contrastive --contrastive=1",
    "pretrain_patch_drop": f"{SHARDS} --init=models/pretrained --patch_drop=0.5",
    "coco": f"{ON_IMAGES} --init=models/pretrained",
    "coco_contrastive": f"{ON_IMAGES} --init=models/contrastive --contrastive=1",
    "coco_styles": f"{IN_STYLES} --init=models/captioner",
    "video": f"{ON_CLIPS} --init=models/video_clips",
    "video_topics": f"{ON_FRAMES} --init=models/video_topics --topics=3",
    "vqa_classify": f"{VQA} --init=models/vqa_classify",
    "vqa_write": f"{VQA} --init=models/vqa_write --objective=write",
    "dense": f"{DENSE} --init=models/dense",
    "ground": f"{GROUND} --init=models/ground",
    "ground_clips": f"{GROUND_CLIPS} --init=models/ground_clips",
    "soft_attention": f"{ON_REGIONS} --init=models/soft_attention",
    "meshed_memory": f"{ON_REGIONS} --init=models/meshed_memory",
    "s2vt_flow": f"{ON_FRAMES} --data.flow=data/flow --init=models/s2vt_flow",
}
# `--init` always draws a new topic head, so these trainings go on from the first release's checkpoint of step 1.
FROM_FIRST_STEP = ("video_topics",)
