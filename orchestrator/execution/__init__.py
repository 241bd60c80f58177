"""Running the missing stages of a plan as Ray Tune trials."""
