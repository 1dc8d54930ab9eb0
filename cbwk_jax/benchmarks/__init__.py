"""What regret is measured against, and the one solver under it."""
