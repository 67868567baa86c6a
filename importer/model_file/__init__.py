"""Running a user's model file, and finding the arguments of its factory."""
