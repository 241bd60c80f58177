"""Generating datasets by rolling out a policy."""
