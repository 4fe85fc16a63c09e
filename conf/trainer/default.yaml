# Arguments of Lightning's Trainer. Add any other with +trainer.NAME=VALUE.
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
precision: auto # bfloat16 where the device has it; else float16 on a GPU, float32 on a CPU.

# The first limit reached ends training. With none, model.training.epochs does.
max_time: null # DD:HH:MM:SS
max_epochs: null
max_steps: null
limit_train_batches: null
fast_dev_run: false

gradient_clip_val: ${oc.select:model.gradient_clip,null}
accumulate_grad_batches: 1
sync_batchnorm: false
deterministic: null
benchmark: null
log_every_n_steps: 20
enable_progress_bar: true
