defaults:
  - /dataset_base@_here_
  - _self_

_target_: drusen.data.layouts.Folder
patient_pattern: '(?i)^(.+?)[_ -](?:left|right|od|os)(?![a-z])'
