"""`vlp push` uploads a model and its card, here to a mock of the hub on the loopback."""

import base64
import hashlib
import json
import shutil
from contextlib import chdir
from dataclasses import replace

import pytest
import yaml
from exportable import photographs, python_blocks, save, save_git
from helpers import new_model
from huggingface_hub import constants

import vlp

REPO = "someone/shapes"


class MockHub:
    """Speaks as much of the hub's protocol as one commit needs. Weights travel through Git LFS, as they really do."""

    def __init__(self, server):
        self.server, self.files, self._large_files, self.private = server, {}, {}, None
        self._serve("/api/repos/create", self._create)
        self._serve("/api/validate-yaml", lambda body: {})
        self._serve(f"/api/models/{REPO}", lambda body: {"id": REPO, "private": self.private})
        self._serve(f"/api/models/{REPO}/preupload/main", self._preupload)
        self._serve(f"/{REPO}.git/info/lfs/objects/batch", self._batch)
        self._serve(f"/api/models/{REPO}/commit/main", self._commit)
        self._serve("/lfs", self._store)

    def publish(self, name, licence):
        self._serve(f"/api/models/{name}", lambda body: {"id": name, "cardData": {"license": licence}})

    def card(self):
        _, metadata, text = self.files["README.md"].decode().split("---\n", 2)
        return yaml.safe_load(metadata), text

    def download(self, folder):
        folder.mkdir(parents=True)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)

    def _serve(self, path, answer):
        def route(request):
            body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
            if request.command == "POST" and request.headers["Authorization"] != "Bearer made-up":
                return request.reply(b'{"error": "Invalid credentials"}', status=401)
            return request.reply(json.dumps(answer(body)).encode())

        self.server.routes[path] = route

    def _create(self, body):
        asked = json.loads(body)
        if self.private is None:
            self.private = bool(asked.get("private")) or asked.get("visibility") == "private"
        return {"url": f"{self.server.url}/{REPO}"}

    def _preupload(self, body):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = ["lfs" if path.endswith(".safetensors") else "regular" for path in paths]
        pairs = zip(paths, modes, strict=True)
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in pairs]}

    def _batch(self, body):
        upload = {"actions": {"upload": {"href": f"{self.server.url}/lfs"}}}
        return {"objects": [entry | upload for entry in json.loads(body)["objects"]]}

    def _store(self, body):
        self._large_files[hashlib.sha256(body).hexdigest()] = body
        return {}

    def _commit(self, body):
        for line in map(json.loads, body.splitlines()):
            entry = line["value"]
            if line["key"] == "file":
                self.files[entry["path"]] = base64.b64decode(entry["content"])
            elif line["key"] == "lfsFile":
                self.files[entry["path"]] = self._large_files[entry["oid"]]
        return {"commitUrl": f"{self.server.url}/{REPO}/commit/{'a' * 40}", "commitOid": "a" * 40}


@pytest.fixture
def hub(server, monkeypatch):
    handler = server.RequestHandlerClass
    for method in ("do_POST", "do_PUT"):
        monkeypatch.setattr(handler, method, handler.do_GET, raising=False)
    for name, value in {"ENDPOINT": server.url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(constants, name, value)
    for name, value in {"HF_TOKEN": "made-up", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    return MockHub(server)


def test_a_run_is_uploaded_with_a_card_whose_example_works(saved_model, hub, vlp_command, tmp_path, capfd):
    card_before = (saved_model / "README.md").read_text()
    printed = vlp_command("push", saved_model.parent, REPO, "--license=mit", "--private")
    assert printed.out == f"{hub.server.url}/{REPO}\n"
    assert hub.private
    assert hub.files.keys() == {"README.md", "config.json", "tokenizer.json", "model.safetensors"}
    assert (saved_model / "README.md").read_text() == card_before
    metadata, text = hub.card()
    assert (metadata["license"], metadata["library_name"], "base_model" in metadata) == ("mit", "vlp", False)
    assert "## Scores" in text

    hub.download(tmp_path / REPO)
    (image,), (code,) = photographs(tmp_path, 1), python_blocks(text)
    with chdir(tmp_path):
        exec(code.replace("photo.jpg", str(image)), {})
    assert capfd.readouterr().out == vlp.load(saved_model).caption(image)[0].text + "\n"


def test_a_checkpoints_optimiser_state_stays_here(saved_model, hub, vlp_command):
    checkpoint = max(saved_model.parent.glob("checkpoints/step-*"))
    assert (checkpoint / "optimizer.safetensors").exists()
    vlp_command("push", checkpoint, REPO, "--license=mit")
    assert hub.files.keys() == {"README.md", "config.json", "tokenizer.json", "model.safetensors"}
    assert hub.private is False


def test_the_licence_is_that_of_the_model_that_a_run_started_from(saved_model, hub, vlp_command, tmp_path):
    model = shutil.copytree(saved_model, tmp_path / "model")
    card = (model / "README.md").read_text()
    assert "    init: null\n" in card
    (model / "README.md").write_text(card.replace("    init: null\n", "    init: maker/base\n"))
    hub.publish("maker/base", "apache-2.0")
    vlp_command("push", model, REPO)
    metadata, _ = hub.card()
    assert (metadata["base_model"], metadata["license"]) == (["maker/base"], "apache-2.0")


def test_base_models_with_different_licences_leave_the_choice_to_the_user(hub, vlp_command, tmp_path):
    model = new_model()
    spec = model.network.spec
    model.network.spec = replace(
        spec, architecture=replace(spec.architecture, bert="maker/bert", tower="resnet18.a1_in1k")
    )
    folder = save(model, tmp_path / "model")
    hub.publish("maker/bert", "mit")
    hub.publish("timm/resnet18.a1_in1k", "apache-2.0")
    message = vlp_command("push", folder, REPO, fails=True)
    assert "--license" in message
    assert "maker/bert has mit, timm/resnet18.a1_in1k has apache-2.0" in message
    assert hub.private is None
    vlp_command("push", folder, REPO, "--license=cc-by-4.0")
    metadata, _ = hub.card()
    assert (metadata["base_model"], metadata["license"]) == (["maker/bert", "timm/resnet18.a1_in1k"], "cc-by-4.0")


def test_an_export_is_uploaded_without_the_users_other_files(hub, vlp_command, tmp_path):
    published, export = save_git(tmp_path / "git"), tmp_path / "export"
    assert "vlp did not write" in vlp_command("push", published, REPO, fails=True)
    vlp_command("export", published, "--format=transformers", "--output", export)
    written = {path.name: path.read_bytes() for path in export.iterdir()}
    (export / "notes.txt").write_text("not for others")
    hub.publish("maker/git", "mit")
    vlp_command("push", export, REPO, "--base_model", "maker/git")
    assert hub.files == written | {"README.md": hub.files["README.md"]}
    metadata, text = hub.card()
    assert (metadata["library_name"], metadata["base_model"], metadata["license"]) == (
        "transformers",
        ["maker/git"],
        "mit",
    )
    (code,) = python_blocks(text)
    assert f"model='{REPO}'" in code


def test_each_mistake_is_one_line_and_uploads_nothing(saved_model, hub, vlp_command, monkeypatch):
    def push(*arguments):
        return vlp_command("push", *arguments, "--license=mit", fails=True)

    assert "OWNER/NAME" in push(saved_model, "no spaces/allowed")
    assert "is not a folder" in push(saved_model / "absent", REPO)
    hub.private = False
    assert "exists and is public" in push(saved_model, REPO, "--private")
    monkeypatch.setenv("HF_TOKEN", "wrong")
    assert "HF_TOKEN" in push(saved_model, REPO)
    hub.server.routes["/api/repos/create"] = lambda request: request.reply(status=400)
    assert f"cannot push to {REPO}" in push(saved_model, REPO)
    assert hub.files == {}
