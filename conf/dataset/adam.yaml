defaults:
  - /dataset_base@_here_
  - _self_

_target_: drusen.data.sources.AdamSource
invert_masks: true
missing_mask_is_empty: true
