"""Off-policy evaluation (OPE): estimating a policy's value from the dataset alone."""
