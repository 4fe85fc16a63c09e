defaults:
  - /dataset_base@_here_
  - _self_

_target_: drusen.data.manifest.Manifest
manifest: null
patient_pattern: '(?i)^(.+?)[_ -](?:left|right|od|os)(?![a-z])' # Where the patient is not given.
