"""`bittrue firmware`: works out what a model's C code has to do, which `exporter/firmware/` then writes.

writing   the command: it chooses by the kind of model, and writes the folder
for_chip  a MAX7800x model: its description, and where its outputs lie in that one's
for_file  a TFLite file
vectors   a golden set as the self-test's vectors, once it is shown to be this model's
job       what `for_chip` and `for_file` return
"""
