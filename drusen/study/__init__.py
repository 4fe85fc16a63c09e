"""Measuring images: one from Python, or a study that `drusen-predict` and `drusen-review` share.

metadata, analysis, analyzer, measurement   one image, from its pixels to its measures
record, store, migration                    study.sqlite, the only source of truth
request, inputs, identity                   the images of a batch, and which record each one is
manifest, spreadsheet, merge                the values that a table supplies
editing, worker, run                        changes to records: a reviewer's, and a batch's
outputs, image_files, export, visits        everything that is derived from the store
"""
