name: zheng
pretrained: false # Unused; lets a sweep set the key for every model.
features: 14
samples: 3000

preprocessing:
  field_px: 650
