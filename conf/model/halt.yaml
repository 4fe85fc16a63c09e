name: halt
pretrained: false # Unused; lets a sweep set the key for every model.

preprocessing:
  field_px: 650
  needs_colour: false
