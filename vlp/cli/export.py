"""`vlp export` writes a model for other runtimes, and `vlp push` uploads one to the Hugging Face hub."""

from pathlib import Path

from vlp.cli.parser import Parser


def export(arguments: list[str]) -> None:
    parser = Parser(prog="vlp export", description="Write a model in a format that runs without vlp.")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model, a run, a checkpoint or a published model")
    add("--format", required=True, choices=("transformers", "onnx"), help="onnx holds every unified captioner")
    add("--output", required=True, type=Path, metavar="DIR", help="a new or empty folder, or an earlier export")
    flags = parser.parse_args(arguments)

    from vlp.export.folder import export_model

    export_model(flags.model, flags.format, flags.output)
    print(flags.output)


def push(arguments: list[str]) -> None:
    parser = Parser(prog="vlp push", description="Upload a model and its card to the Hugging Face hub.")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a saved model, a run, a checkpoint, or a folder that `vlp export` wrote")
    add("repo", metavar="REPO", help="the repository, as OWNER/NAME; it is made if it does not exist")
    add("--license", metavar="ID", help="the hub's name for it, such as apache-2.0; by default that of the base models")
    add("--base_model", nargs="+", metavar="NAME", help="the published models that it started from, if vlp cannot tell")
    add("--private", action="store_true", help="let only its owner see the repository")
    flags = parser.parse_args(arguments)

    from vlp.export.hub import push_model

    print(push_model(flags.model, flags.repo, flags.license, flags.base_model, flags.private))
