"""The store: stage results, commit records, manifests and integrity checks."""
