"""Reading the files that the generator writes, and what its firmware prints.

folder       a whole generated folder, with the options that it was generated with
sample_data  the input, in `sampledata.h`
answers      the expected outputs, in `sampleoutput.h`, and the outputs that a board prints
c_source     the little C that these have to read
"""
