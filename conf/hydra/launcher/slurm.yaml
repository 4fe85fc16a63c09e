# A Slurm job for each job of the sweep. Needs the slurm extra.
defaults:
  - submitit_slurm
  - _self_

timeout_min: 240
cpus_per_task: 8
gpus_per_node: 1
tasks_per_node: ${max:1,${.gpus_per_node}} # Lightning needs one task for each GPU.
mem_gb: 16
max_num_timeout: 3 # A job that times out is requeued, and resumes.
