"""What several test modules share: builders of models and files, and ways to run them without bittrue."""
