"""Network descriptions: the YAML files that the code generator reads, as graphs."""
