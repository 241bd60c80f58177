"""Reading stores and score files into DataFrames."""
