"""`python -m vlp` runs the `vlp` command. This is how torchrun starts the ranks of a Slurm job."""

from vlp.cli import main

if __name__ == "__main__":
    main()
