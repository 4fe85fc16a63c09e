"""Reading and writing files: images, DICOM, masks, tables, discovery and atomic writes."""
