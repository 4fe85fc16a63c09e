defaults:
  - /dataset_base@_here_
  - _self_

_target_: drusen.data.sources.IdridSource
lesion: hard_exudates # Or soft_exudates, with missing_mask_is_empty=true.
target: ${.lesion}
