name: liu
pretrained: false # Unused; lets a sweep set the key for every model.
samples: 4000
steps: 12

preprocessing:
  field_px: 650
