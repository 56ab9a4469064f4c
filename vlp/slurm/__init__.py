"""A recipe as a Slurm job: `job` watches over it from the batch script, and `node` starts each node's ranks."""
