"""What a golden set records of a model beside its values."""
