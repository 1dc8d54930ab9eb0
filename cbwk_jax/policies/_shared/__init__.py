"""The pieces that several policies are built from."""
