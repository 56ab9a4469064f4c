"""Caption scenes of the built-in shapes that no training has seen, and check the things that the captions name.

python pretrain/show_shapes.py MODEL
"""

import argparse

import vlp
from vlp.data.shapes.language import place
from vlp.data.shapes.samples import Shapes, scene_of, share_of_things_right

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    scenes = list(Shapes("unseen", 300))
    captions = vlp.load(parser.parse_args().model).caption(scene.media for scene in scenes)
    written = [(scene.key, caption.text) for scene, caption in zip(scenes, captions, strict=True)]
    for key, text in written[:8]:
        truth = ", ".join(
            f"{thing.size} {thing.colour} {thing.shape} ({place(thing)})" for thing in scene_of(key).things
        )
        print(f"wrote: {text}\ntruth: {truth}\n")
    right = share_of_things_right(written)
    print(f"In {len(scenes)} unseen scenes, {right:.1%} of the things named have the right colour and shape.")
