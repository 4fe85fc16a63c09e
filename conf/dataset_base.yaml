# The keys of every data set. docs/data.md describes them.
root: null
target: drusen
patient_pattern: null

mask_value: null
invert_masks: false
mask_orientation: auto
missing_mask_is_empty: false

split_seed: 0
test_fraction: 0.2
val_fraction: 0.15
train_count: null
fold: null
folds: 5

window: 64
stride: ${.window}

cache_dir: ${oc.env:DRUSEN_CACHE,outputs/cache}
workers: auto
