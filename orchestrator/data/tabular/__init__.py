"""Users' tables and arrays: column roles, row order and episode boundaries."""
