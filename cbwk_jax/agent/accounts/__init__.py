"""What an agent has spent, holds and has counted."""
