"""Benchmarks. Run `make bench` on an idle machine, and compare only timings from the same run."""
