"""What is kept on disk: the identity of parts, manifests, locks and migrations."""
