"""Published dataset formats: D4RL's HDF5 files and Minari."""
