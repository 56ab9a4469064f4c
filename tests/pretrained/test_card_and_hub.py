"""Sharing a model: its card, and loading it by its name on the hub."""

import hashlib
import json
import subprocess
import sys

import yaml
from helpers import SMALL_MODEL, environment, write_karpathy

import vlp
from vlp.data.shapes.samples import Shapes


def test_the_model_card_has_data_settings_and_scores_but_no_folders(saved_model, vlp_command, tmp_path):
    data = write_karpathy(tmp_path / "data", train=4, val=3)
    vlp_command(
        "finetune", "coco", *SMALL_MODEL, *data, "--init", saved_model, "--train.steps=2", "--output", tmp_path / "run"
    )
    card = (tmp_path / "run" / "model" / "README.md").read_text()
    score = json.loads((tmp_path / "run" / "scores.json").read_text())["val"]["CIDEr"]
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "vlp"
    assert all(
        text in card
        for text in ("annotations: dataset.json", "4 training samples", "steps: 2", f"CIDEr | {score:.4g} |")
    )
    assert str(tmp_path.parent) not in card
    assert "| loss |" in (saved_model / "README.md").read_text()


def test_a_model_loads_by_its_hub_name_without_the_training_libraries(saved_model, server, tmp_path):
    commit, files = "a" * 40, {file.name: file.read_bytes() for file in saved_model.iterdir()}
    listing = [
        {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
        for name, body in files.items()
    ]
    about = {"id": "someone/shapes", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
    for path in ("", "/revision/main"):
        server.routes[f"/api/models/someone/shapes{path}"] = json.dumps(about).encode()
    server.routes[f"/api/models/someone/shapes/tree/{commit}"] = json.dumps(listing).encode()
    for entry in listing:
        headers = {"X-Repo-Commit": commit, "ETag": entry["oid"], "Content-Length": entry["size"]}
        server.routes[f"/someone/shapes/resolve/{commit}/{entry['path']}"] = (
            lambda request, body=files[entry["path"]], headers=headers: request.reply(body, headers=headers)
        )
    (picture := Shapes("test", 1)[0].media).save(tmp_path / "a.png")
    program = "import sys; from vlp.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    variables = environment(
        HF_ENDPOINT=server.url,
        HF_HUB_CACHE=str(tmp_path / "hub"),
        HF_TOKEN="",
        NO_PROXY="127.0.0.1",
        no_proxy="127.0.0.1",
    )
    command = [sys.executable, "-c", program, "caption", "a.png", "--model=someone/shapes"]
    caption, modules = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True).splitlines()
    assert caption == f"a.png\t{vlp.load(saved_model).caption(picture)[0].text}"
    assert not {"deepspeed", "webdataset", "accelerate", "transformers", "av"} & set(modules.split())
