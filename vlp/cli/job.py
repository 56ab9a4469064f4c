"""`vlp job`, which the Slurm scripts in `launch/` run."""

from vlp.cli.parser import Parser
from vlp.slurm.job import run_job


def main(arguments: list[str]) -> None:
    parser = Parser(prog="vlp job", description="Run a command, with its flags, on all nodes of this Slurm job.")
    parser.add_argument("command", choices=("pretrain", "finetune", "evaluate"))
    parser.parse_args(arguments[:1])
    run_job(arguments)
