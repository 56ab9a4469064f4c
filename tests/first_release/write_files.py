"""Write `files/` with the first release: `python tests/first_release/write_files.py CHECKOUT WORK_FOLDER`.

CHECKOUT holds commit 35471d4. Whatever WORK_FOLDER already holds is kept, so a case can be added without changing the
others. This script is the only file here that uses that commit's internals.
"""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import tarfile
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import commands
import torch
from made_up_data import write_data

STOPPED = 75  # The exit status of a run that saved and can go on.
ON_FEATURES = "--train.steps=60 --train.batch_size=6 --train.learning_rate=0.03"
# At the higher rate a model learns to ignore a new tower, and its results then say little about the tower's weights.
ON_PIXELS = "--train.steps=400 --train.batch_size=6 --train.learning_rate=0.008 --train.tower_rate=0.5"
BRIEF = "--train.eval_every=1000 --decoding.max_length=10"


def main(checkout, work):
    sys.path.insert(0, str(checkout))
    assert Path(import_module("vlp").__file__).is_relative_to(checkout)
    for module in ("vlp.cli.pretrain", "vlp.recipes.coco"):  # Each command is forked, and need not import these again.
        import_module(module)
    work.mkdir(parents=True, exist_ok=True)
    os.chdir(work)
    os.environ["VLP_CACHE"] = str(work / "cache")
    torch.set_num_threads(1)
    if not Path("data").exists():
        write_data(Path("data"))
        for command in commands.SHARDING:
            run(command)
    pack("data", ["data"])
    if not Path("published").exists():
        write_published_models(Path("published"))
    write_models()
    write_runs()
    write_losses()
    pack_runs()


def run(command, stop_after=None):
    """Run a `vlp` command in a process of its own, which gets SIGTERM after the step `stop_after`."""
    process = multiprocessing.get_context("fork").Process(target=_run_here, args=(command, stop_after))
    process.start()
    process.join()
    assert process.exitcode == (STOPPED if stop_after else 0), command


def _run_here(command, stop_after):
    from vlp.cli import main as vlp_main
    from vlp.train.loop import _Trainer

    advance = _Trainer._advance

    def advance_then_signal(trainer, step, *arguments):
        advance(trainer, step, *arguments)
        if step == stop_after:
            signal.raise_signal(signal.SIGTERM)

    _Trainer._advance = advance_then_signal
    threads = [] if command.startswith("shard") else ["--train.threads=1"]
    vlp_main([*command.split(), *threads])


def write_published_models(folder):
    """Write a random BERT and a random GIT in the layout of transformers, for models to start from."""
    import transformers

    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a the red green blue sq ##uare on is left right ."
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words.split())})
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(tokenizer), "max_position_embeddings": 128, "initializer_range": 0.2}
    torch.manual_seed(0)
    transformers.BertForMaskedLM(transformers.BertConfig(**text)).save_pretrained(folder / "bert")
    tokenizer.save_pretrained(folder / "bert")
    vision = sizes | {"image_size": 16, "patch_size": 4}
    git = transformers.GitConfig(vision_config=vision, bos_token_id=2, eos_token_id=3, **text)
    transformers.GitForCausalLM(git).save_pretrained(folder / "git")
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 18}, crop_size=16)
    transformers.GitProcessor(pixels, tokenizer).save_pretrained(folder / "git")


def write_models():
    from released import results_of

    for name, model in commands.MODELS.items():
        if not Path("models", name).exists():
            training = ON_PIXELS if model.media in (commands.IMAGES, commands.CLIPS) else ON_FEATURES
            run(f"{model.command} {training} {BRIEF} --output=training/{name}")
            save_perturbed(Path("training", name, "model"), Path("models", name))
    results = {name: results_of(f"models/{name}", *model[1:]) for name, model in commands.MODELS.items()}
    record("models", results)
    folders = {name: f"models/{name}" for name in commands.MODELS}
    baselines = [folder for name, folder in folders.items() if "--architecture" in commands.MODELS[name].command]
    pack("baselines", baselines)
    pack("models", [folder for folder in folders.values() if folder not in baselines])


def save_perturbed(source, target):
    """Add noise to every weight, so that none is left at 0 or 1, and round it, so that the file compresses well."""
    from vlp.pretrained.store import WEIGHTS, model_files, read_model
    from vlp.train.checkpoints import save_model

    model = read_model(source)
    torch.manual_seed(0)
    weights = model.network.state_dict()
    for weight in weights.values():
        if weight.is_floating_point():
            weight.copy_(((weight + 0.04 * torch.randn_like(weight)) * 32).round() / 32)
    save_model(target, {WEIGHTS: weights, **model_files(model)})


def write_runs():
    from released import losses_of, results_of, scored_ids

    results = {}
    for name, command in commands.STOPPED_RUNS.items():
        resumed = stop_and_resume(f"{command} {commands.SIX_STEPS}", name, commands.STOPPED_AFTER)
        results[name] = {"losses": losses_of(resumed), "scored": scored_ids(resumed)}
    if not Path("runs/finished").exists():
        run(f"{commands.FINISHED_RUN} --output=runs/finished")
    results["checkpoint"] = results_of("runs/finished/checkpoints/step-00000006", commands.REGIONS, ["captions"])
    record("runs", results)


def stop_and_resume(command, name, step):
    """Leave a run that was stopped after `step` in `runs/`, and return the folder of a copy that went on to the end."""
    stopped, resumed = Path("runs", name), Path("resumed", name)
    if not stopped.exists():
        run(f"{command} --output={stopped}", stop_after=step)
    if not resumed.exists():
        shutil.copytree(stopped, resumed)
        run(f"{command} --output={resumed}")
    return resumed


def write_losses():
    from released import losses_of

    losses = {}
    for name, command in commands.TRAININGS.items():
        folder = Path("fifty_steps", name)
        if name in commands.FROM_FIRST_STEP:
            folder = stop_and_resume(f"{command} {commands.FIFTY_STEPS}", f"fifty_steps_{name}", step=1)
        elif not folder.exists():
            run(f"{command} {commands.FIFTY_STEPS} --output={folder}")
        losses[name] = losses_of(folder)
    record("losses", losses)


def record(name, results):
    """Write one line for each case."""
    from released import FILES

    rounded = json.loads(json.dumps(results), parse_float=lambda number: round(float(number), 6))
    lines = [f"{json.dumps(case)}: {json.dumps(result)}" for case, result in rounded.items()]
    (FILES / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def pack_runs():
    archives = {"pretrain": "pretraining_runs", "coco": "caption_runs"}
    folders = defaultdict(list)
    for folder in sorted(Path("runs").iterdir()):
        folders[archives.get(folder.name.partition("_")[0], "other_runs")].append(folder)
    for name, members in folders.items():
        pack(name, members)


def pack(name, folders):
    """Write an archive whose bytes depend only on the files' names and contents. xz stores equal files once."""
    from released import FILES

    def anonymous(member):
        return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)

    FILES.mkdir(exist_ok=True)
    with tarfile.open(FILES / f"{name}.tar.xz", "w:xz", preset=9) as tar:
        for folder in folders:
            tar.add(folder, filter=anonymous)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
