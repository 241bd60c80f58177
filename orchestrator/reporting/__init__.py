"""Report generation: load runs, compute statistics, plot figures and write the output files."""
