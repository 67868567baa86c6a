"""What each target computes and holds. No torch."""
