"""What `cbwk doctor` checks and times."""
