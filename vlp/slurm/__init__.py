"""A recipe as a Slurm job.

The batch scripts in `launch/` call `run_job` in `job.py`. It has `srun` start `node.py` on each node, where torchrun
starts a rank for each GPU. Shortly before the time limit, `job.py` creates a stop file. The ranks see it, save and
exit, and the job requeues itself.
"""
